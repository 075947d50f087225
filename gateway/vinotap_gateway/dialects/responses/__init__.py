"""OpenAI's Responses API."""

from vinotap_gateway.core.dialect import Dialect, api_key_or_authorization
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.dialects.responses import routes

DIALECT = Dialect([routes.router], paths=("/v1/responses",), error_body=ApiError.body, key_of=api_key_or_authorization)
