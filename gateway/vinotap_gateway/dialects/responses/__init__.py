"""OpenAI's Responses API."""

from vinotap_gateway.core.dialect import Dialect, authorization_header
from vinotap_gateway.core.errors import ApiError

DIALECT = Dialect([], paths=("/v1/responses",), error_body=ApiError.body, key_of=authorization_header)
