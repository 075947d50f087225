"""Guards every request: bounds its body and its tenant's share, and stops its work when the caller leaves."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vinotap.fairness import Holding, Lane, Shares
from vinotap.limits import MIB
from vinotap_gateway.core.accounts import ACCOUNT, Account
from vinotap_gateway.core.dialect import error_response
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions


class GuardRequests:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, options: GatewayOptions) -> None:
        self._app = app
        self._options = options
        self._places = Shares(options.max_connections)
        self._memory = Shares(options.max_buffered_mb * MIB)
        self._lanes: defaultdict[str | None, Lane] = defaultdict(Lane)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        tenant, is_socket = scope["state"]["tenant"], scope["type"] == "websocket"
        # A WebSocket keeps its place while it is idle, so sockets get only a share even on a server without keys.
        owner = None if is_socket and not tenant else tenant
        with Holding(self._places, owner) as place, Holding(self._memory, tenant) as memory:
            scope["state"]["account"] = account = Account(self._options, memory, self._lanes[tenant])
            token = ACCOUNT.set(account)
            try:
                if tenant is not None and not place.resize(1):  # a connection without a key gives way by itself
                    await error_response(scope, self._too_many())(scope, receive, send)
                elif is_socket:
                    await self._app(scope, receive, send)
                else:
                    await self._serve(scope, receive, send)
            finally:
                ACCOUNT.reset(token)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        try:
            inbox.put_nowait({"type": "http.request", "body": await self._read_body(scope, receive)})
        except ApiError as error:
            ACCOUNT.get().hold(0)
            await error_response(scope, error)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await _until_departure(self._app(scope, inbox.get, send), receive)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        if scope["state"]["tenant"] is None:  # no route that is open to all takes a body
            return b""
        self._require_size(int(Headers(scope=scope).get("content-length", 0)))
        pieces, size = [], 0
        while True:
            try:
                async with asyncio.timeout(patience := self._options.progress_timeout):
                    message = await receive()
            except TimeoutError:
                text = f"The request's body made no progress for {patience:g} s (--progress-timeout)."
                raise ApiError(408, "no_progress", text) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            pieces.append(message.get("body", b""))
            self._require_size(size := size + len(pieces[-1]))
            # The bytes received, not Content-Length, so that a slow caller takes no room from others.
            ACCOUNT.get().hold(size)
            if not message.get("more_body"):
                return b"".join(pieces)

    def _require_size(self, size: int) -> None:
        if size > (limit := self._options.max_request_mb) * MIB:
            raise ApiError(413, "request_too_large", f"The request is larger than {limit} MiB (--max-request-mb).")

    def _too_many(self) -> ApiError:
        places = f"{self._options.max_connections} connections (--max-connections)"
        message = f"The gateway takes {places}, and this caller's share of them is in use. Try again."
        return ApiError(429, "overloaded", message, retry_after=1)


async def _until_departure(handling: Awaitable[None], receive: Receive) -> None:
    async def leave() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    work, departure = asyncio.ensure_future(handling), asyncio.ensure_future(leave())
    try:
        await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        departure.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()
