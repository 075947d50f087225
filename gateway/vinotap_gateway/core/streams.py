"""Streamed responses, such as server-sent events."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vinotap import VinotapError
from vinotap.metadata import REQUEST_ID
from vinotap_gateway.core.errors import ApiError, Json, as_api_error

log = logging.getLogger(__name__)

_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds the stream back
]


@dataclass(frozen=True, slots=True)
class Framing:
    content_type: bytes
    frame: str  # a format string, where "{0}" is the chunk as JSON, and "{1[type]}" its field "type"
    ending: str
    keep_alive: str
    failure: Callable[[ApiError], Json]
    ends_failures: bool = False  # whether the ending follows a failure too


SSE = Framing(
    b"text/event-stream; charset=utf-8", "data: {}\n\n", "data: [DONE]\n\n", ": keep-alive\n\n", ApiError.body
)
NAMED_EVENT = "event: {1[type]}\ndata: {0}\n\n"


class Stream(Response):
    """Sends the status only once `chunks` has yielded, so that a refusal is still a plain HTTP error.

    A chunk of None sends nothing but starts the response.
    """

    def __init__(self, chunks: AsyncGenerator[Json | None, None], framing: Framing, keep_alive: float) -> None:
        super().__init__()
        self._chunks = chunks
        self._framing = framing
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            headers = [(b"content-type", self._framing.content_type), *_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._last_sent = time.monotonic()
            pulse = asyncio.create_task(self._pulse(send))
            try:
                await self._send_chunk(send, first)
                async for chunk in chunks:
                    await self._send_chunk(send, chunk)
                await self._send(send, self._framing.ending)
            except Exception as error:
                if not isinstance(error, VinotapError):
                    log.exception("A stream failed", extra={"request_id": scope["state"]["metadata"][REQUEST_ID]})
                # Most clients take a stream that simply ends for a success, so the error is sent as an event.
                await self._send_chunk(send, self._framing.failure(as_api_error(error)))
                await self._send(send, self._framing.ending * self._framing.ends_failures)
            finally:
                pulse.cancel()
        await send({"type": "http.response.body"})

    async def _pulse(self, send: Send) -> None:
        """Keeps proxies from closing a stream that is silent in the queue or during a long prefill."""
        while self._framing.keep_alive:
            if (due := self._last_sent + self._keep_alive - time.monotonic()) > 0:
                await asyncio.sleep(due)
            else:
                await self._send(send, self._framing.keep_alive)

    async def _send_chunk(self, send: Send, chunk: Json | None) -> None:
        if chunk is not None:
            # ASCII only: some clients split lines at U+2028 and U+0085 too.
            text = json.dumps(chunk, separators=(",", ":"), allow_nan=False)
            await self._send(send, self._framing.frame.format(text, chunk))

    async def _send(self, send: Send, text: str) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
