"""Decides who may call at all, before a body is read: by the host that they ask for, their origin and their key."""

import base64
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vinotap_gateway.errors import ApiError
from vinotap_gateway.options import GatewayOptions, Keys

# A page cannot set a header on a WebSocket, so it offers its key as a subprotocol, in base64url.
_KEY_PROTOCOL = "bearer."


def is_open(path: str) -> bool:
    """The page holds no data, and must load to ask for a key."""
    return path in ("/health", "/") or path.startswith("/ui/")


class GuardAccess:
    def __init__(self, app: ASGIApp, options: GatewayOptions, keys: Keys) -> None:
        self._app = app
        self._options = options
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(scope)):
            await self._app(scope, receive, send)
        else:
            await refusal.response(scope["path"])(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if not self._is_own(host):
            return ApiError(
                403, "host_not_allowed", "This server is on loopback and takes no such Host (--allow-host)."
            )
        # Browsers leave it to the server to keep other sites off a WebSocket.
        is_foreign = (
            origin and origin.partition("://")[2] != host and not {"*", origin} & set(self._options.cors_origin)
        )
        if scope["type"] == "websocket" and is_foreign:
            return ApiError(403, "origin_not_allowed", "Pages from this origin may not call (--cors-origin).")
        authorization = headers.get("authorization") or _offered_key(scope)
        if authorization.isascii() and authorization.isprintable() and 0 < len(authorization) < 1024:
            scope["state"]["metadata"]["authorization"] = authorization
        if tenant := self._keys.tenant_of(authorization):
            scope["state"]["metadata"]["x-vinotap-tenant"] = tenant  # for a service that has no keys of its own
        if tenant is not None or is_open(scope["path"]):
            return None
        return ApiError(401, "invalid_api_key", 'The API key is missing or wrong. Send "Authorization: Bearer KEY".')

    def _is_own(self, host: str) -> bool:
        """Else a site could point its own name at loopback, and call as the same origin."""
        allowed = [name.lower() for name in self._options.allow_host]
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if name in allowed or name.rpartition(".")[2] == "localhost":
                return True
            if ipaddress.ip_address(name).is_loopback:
                return True
        return "*" in allowed


def _offered_key(scope: Scope) -> str:
    for protocol in scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            with suppress(ValueError):
                return f"Bearer {base64.urlsafe_b64decode(protocol.removeprefix(_KEY_PROTOCOL) + '==').decode()}"
    return ""
