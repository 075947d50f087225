"""The Ollama API."""

from vinotap_gateway.core.dialect import Dialect, authorization_header
from vinotap_gateway.dialects.ollama import events, routes

DIALECT = Dialect([routes.router], paths=("/api/",), error_body=events.error_body, key_of=authorization_header)
