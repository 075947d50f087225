"""Replies that are not streamed: written off the event loop, bounded, and sent as fast as the caller reads."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vinotap.fairness import checkpoint
from vinotap.limits import MIB
from vinotap_gateway.core.accounts import ACCOUNT, offload_if_large
from vinotap_gateway.core.errors import ApiError, Json

_PIECE_BYTES = 256 * 1024
_DEPTH = 5  # at which a reply's values are small, such as one token's log probabilities


class _Whole(Response):
    def __init__(self, data: bytearray) -> None:
        super().__init__(headers={"content-length": str(len(data))}, media_type="application/json")
        self._data = memoryview(data)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """In pieces, so that a reply which is not read still counts for --max-buffered-mb."""
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for start in range(0, len(self._data), _PIECE_BYTES):
            piece, more = bytes(self._data[start : start + _PIECE_BYTES]), start + _PIECE_BYTES < len(self._data)
            await send({"type": "http.response.body", "body": piece, "more_body": more})


async def whole(build: Callable[[], Json], size: int, can_stream: bool = False) -> Response:
    """`size` is the bytes of its source that the request does not yet hold. Give a long list as an iterator.

    --max-reply-mb applies only if the caller `can_stream`, since other replies have no second way to be read.
    """
    account = ACCOUNT.get()
    before, limit = account.memory.size, account.options.max_reply_mb

    def write() -> bytearray:
        data = bytearray()
        for piece in _pieces(build(), _DEPTH):
            checkpoint()
            if can_stream and len(data) + len(piece) > limit * MIB:
                message = f"The reply is larger than {limit} MiB (--max-reply-mb). Stream it, or ask for less."
                raise ApiError(400, "limit_exceeded", message)
            data += piece
        return data

    account.keep(before, parsed=size)
    data = await offload_if_large(write)
    account.keep(before + len(data))
    return _Whole(data)


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if not (depth and value):
        yield to_json(value, inf_nan_mode="null")
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(key) + b":"
            yield from _pieces(item, depth - 1)
        yield b"}"
    elif isinstance(value, Iterator) or (isinstance(value, list) and isinstance(value[0], dict)):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _pieces(item, depth - 1)
        yield b"]"
    else:
        yield from _pieces(value, 0)
