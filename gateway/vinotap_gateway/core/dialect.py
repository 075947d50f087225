"""What an HTTP API declares, so that the core can find a request's key and shape its errors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Scope

from vinotap_gateway.core.errors import ApiError, Json, as_api_error


@dataclass(frozen=True, slots=True)
class Dialect:
    routers: Sequence[APIRouter]
    paths: tuple[str, ...]  # the prefixes that it owns; of all dialects' prefixes, the longest match wins
    error_body: Callable[[ApiError], Json]
    key_of: Callable[[HTTPConnection], str]  # the caller's key as "Bearer KEY", or ""
    key_header: str = "Authorization: Bearer KEY"  # what a 401 tells the caller to send


def authorization_header(request: HTTPConnection) -> str:
    return request.headers.get("authorization", "")


def api_key_or_authorization(request: HTTPConnection) -> str:
    """Anthropic's clients send their key in x-api-key. Some send both headers, and then Authorization counts."""
    key = request.headers.get("x-api-key")
    return authorization_header(request) or (f"Bearer {key}" if key else "")


def dialect_of(scope: Scope) -> Dialect:
    """Found by path, since a key is checked, and many errors are raised, before a route is chosen."""
    owners: dict[str, Dialect] = {path: dialect for dialect in scope["app"].state.dialects for path in dialect.paths}
    return owners[max(filter(scope["path"].startswith, owners), key=len)]


def error_response(scope: Scope, cause: Exception) -> JSONResponse:
    error = as_api_error(cause)
    if isinstance(cause, HTTPException) and error.status in (404, 405):  # the usual cause is a wrong base URL
        asked = f"{scope.get('method', 'GET')[:20]} {quote(scope['path'], safe='/:')[:200]}"
        error = ApiError(error.status, error.code, f"{cause.detail}: {asked}. /docs lists the routes.")
    headers = dict(cause.headers or {}) if isinstance(cause, HTTPException) else {}
    headers |= {} if error.retry_after is None else {"Retry-After": str(max(math.ceil(error.retry_after), 1))}
    headers |= {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    return JSONResponse(dialect_of(scope).error_body(error), error.status, headers)
