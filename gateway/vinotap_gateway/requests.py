"""Guards every request: bounds its body, and stops its work when the caller leaves."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vinotap_gateway.errors import ApiError
from vinotap_gateway.options import GatewayOptions


class GuardRequests:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, options: GatewayOptions) -> None:
        self._app = app
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            body = await self._read_body(Headers(scope=scope), receive)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
            return
        if body is None:
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        # After the body, the only message left is the disconnect.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the caller left."""
        self._require_size(int(headers.get("content-length", 0)))
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(patience := self._options.progress_timeout):
                    message = await receive()
            except TimeoutError:
                text = f"The request's body made no progress for {patience:g} s (--progress-timeout)."
                raise ApiError(408, "no_progress", text) from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            self._require_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _require_size(self, size: int) -> None:
        if size > (limit := self._options.max_request_mb) * 1024 * 1024:
            raise ApiError(413, "request_too_large", f"The request is larger than {limit} MiB (--max-request-mb).")
