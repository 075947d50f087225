"""A recording as a stream of samples, which a helper process decodes a little ahead of its reader."""

import asyncio
from functools import partial

import numpy as np

from vinotap_service.media.audio import NO_SAMPLES, RATE, AudioReader, Piece, Samples
from vinotap_service.processes.helpers import HelperPool, Remote

_PIECE = 32 * RATE


class Recording:
    """Close it, or the helpers keep its file."""

    def __init__(self, data: bytes, field: str, max_minutes: float, helpers: HelperPool | None) -> None:
        self.position = 0  # of the next sample
        self.warnings: tuple[str, ...] = ()  # known once it has been read to its end
        self._held = NO_SAMPLES
        self._reader = Remote(helpers, partial(AudioReader, data, field, max_minutes), has_input=True)
        self._next: asyncio.Task[Piece] | None = asyncio.create_task(self._read(0))

    async def peek(self, count: int) -> Samples:
        """The next samples. Fewer than `count` means that the recording ends with them."""
        while len(self._held) < count and self._next:
            piece = await self._next
            self._held, self.warnings = np.concatenate([self._held, piece.samples]), piece.warnings
            self._next = None if piece.is_last else asyncio.create_task(self._read(self.position + len(self._held)))
        return self._held[:count]

    def advance(self, count: int) -> None:
        self._held, self.position = self._held[count:], self.position + count

    def close(self) -> None:
        if self._next and not (self._next.cancel() or self._next.cancelled()):
            self._next.exception()  # else asyncio logs an error that nobody has waited for
        self._reader.close()

    async def _read(self, start: int) -> Piece:
        while (piece := await self._reader.call(AudioReader.read, start, _PIECE)) is None:
            pass
        return piece
