"""Guards every request: bounds its body, and stops its work when the caller leaves."""

import asyncio
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vinotap.limits import MIB
from vinotap_gateway.core.bodies import SMALL_BODY_BYTES
from vinotap_gateway.core.dialect import error_response
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions


class GuardRequests:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, options: GatewayOptions) -> None:
        self._app = app
        self._options = options
        self._large: dict[int, int] = {}  # the bytes that each request with a large body has sent, by its scope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        try:
            inbox.put_nowait({"type": "http.request", "body": await self._read_body(scope, receive)})
        except ApiError as error:
            await error_response(scope, error)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await _until_departure(self._app(scope, inbox.get, send), receive)
        finally:
            self._large.pop(id(scope), None)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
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
            if size > SMALL_BODY_BYTES:
                self._hold(scope, size)
            if not message.get("more_body"):
                return b"".join(pieces)

    def _require_size(self, size: int) -> None:
        if size > (limit := self._options.max_request_mb) * MIB:
            raise ApiError(413, "request_too_large", f"The request is larger than {limit} MiB (--max-request-mb).")

    def _hold(self, scope: Scope, size: int) -> None:
        """Counts the bytes received, not Content-Length, so that a slow caller takes no room from others."""
        self._large[id(scope)], limit = size, self._options.max_buffered_mb
        if len(self._large) > 1 and sum(self._large.values()) > limit * MIB:
            del self._large[id(scope)]
            message = f"The gateway is busy with {limit} MiB of requests, its limit (--max-buffered-mb). Try again."
            raise ApiError(429, "overloaded", message, retry_after=1)


async def _until_departure(handling: Awaitable[None], receive: Receive) -> None:
    # After the body, the only message left is the disconnect.
    work, departure = asyncio.ensure_future(handling), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        departure.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()
