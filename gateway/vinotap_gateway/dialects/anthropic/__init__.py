"""Anthropic's Messages API."""

from vinotap_gateway.core.dialect import Dialect, api_key_or_authorization
from vinotap_gateway.dialects.anthropic import errors, routes

DIALECT = Dialect(
    [routes.router],
    paths=("/v1/messages",),
    error_body=errors.error_body,
    key_of=api_key_or_authorization,
    key_header="x-api-key: KEY",
)
