"""Decides who may call at all, before a body is read: by the host that they ask for, their origin and their key."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from vinotap.metadata import OPERATOR, TENANT
from vinotap_gateway.core.dialect import dialect_of, error_response
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions, Keys


def is_open(path: str) -> bool:
    """True for paths that need no key. The web page holds no data, and must load before it can ask for one."""
    return path in ("/health", "/") or path.startswith("/ui/")


def origin_refusal(headers: Headers, options: GatewayOptions) -> ApiError | None:
    """Refuses a page of another site that --cors-origin does not list, for requests that have no CORS preflight."""
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
    if origin and origin.partition("://")[2] != host and not {"*", origin} & set(options.cors_origin):
        return ApiError(403, "origin_not_allowed", "Pages from this origin may not call (--cors-origin).")
    return None


class GuardAccess:
    def __init__(self, app: ASGIApp, options: GatewayOptions, keys: Keys) -> None:
        self._app = app
        self._options = options
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(scope)):
            await self._app(scope, receive, send)
        else:
            await error_response(scope, refusal)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = (request := HTTPConnection(scope)).headers
        if not self._is_own(headers.get("host", "localhost").lower()):
            return ApiError(
                403, "host_not_allowed", "This server is on loopback and takes no such Host (--allow-host)."
            )
        # CORS does not cover WebSockets, so their origin is checked here.
        if scope["type"] == "websocket" and (refusal := origin_refusal(headers, self._options)):
            return refusal
        authorization = (dialect := dialect_of(scope)).key_of(request)
        if authorization.isascii() and authorization.isprintable() and 0 < len(authorization) < 1024:
            request.state.metadata["authorization"] = authorization
        request.state.tenant = tenant = self._keys.tenant_of(authorization)
        if connection := scope["state"].get("connection"):
            connection.claim(tenant)
        if tenant:  # stated for a service that has no keys of its own
            request.state.metadata[TENANT] = tenant
            request.state.metadata |= {OPERATOR: "true"} if self._keys.is_operator(authorization) else {}
        if tenant is not None or is_open(scope["path"]):
            return None
        return ApiError(401, "invalid_api_key", f'The API key is missing or wrong. Send "{dialect.key_header}".')

    def _is_own(self, host: str) -> bool:
        """Stops DNS rebinding, where a site points its own name at loopback to call as the same origin."""
        allowed = [name.lower() for name in self._options.allow_host]
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if name in allowed or name.rpartition(".")[2] == "localhost":
                return True
            if ipaddress.ip_address(name).is_loopback:
                return True
        return "*" in allowed
