"""uvicorn's WebSocket protocol, with bounds on the memory and the time that frames take."""

import time
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame

from vinotap.fairness import Holding
from vinotap_gateway.core.accounts import SMALL_BYTES
from vinotap_gateway.server.connections import Connection

_SLICE_BYTES = 4096  # one read can hold 40,000 frames
_SMALL_FRAME_BYTES, _MOST_SMALL_FRAMES = 512, 2000  # a second


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connection: Connection = self.app_state["connection"]
        self._memory: Holding | None = None  # for the message that is arriving
        self._arrived = 0
        self._second, self._small_frames = 0, 0

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.forget()
        self._hold(0)
        # The parser is part of a cycle, so its buffers would stay until a collection.
        self.conn.reader.discard()
        self.frames = []

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            if self.transport.is_closing():
                return
            self._arrived += len(piece := data[start : start + _SLICE_BYTES])
            super().data_received(piece)
            if self._small_frames > _MOST_SMALL_FRAMES:
                self._fail(CloseCode.POLICY_VIOLATION, f"More than {_MOST_SMALL_FRAMES} frames came in a second.")
        if self._arrived > 2 * self.config.ws_max_size:  # endless empty fragments
            self._fail(CloseCode.MESSAGE_TOO_BIG, "The message has too many fragments.")
        elif not self._hold(self._arrived if self._arrived > SMALL_BYTES else 0):
            self._fail(CloseCode.TRY_AGAIN_LATER, "This caller's share of --max-buffered-mb is taken.")

    def handle_events(self) -> None:
        frames = [event for event in self.conn.events if isinstance(event, Frame)]
        super().handle_events()
        if (second := int(time.monotonic())) != self._second:
            self._second, self._small_frames = second, 0
        for frame in frames:
            self._small_frames += len(frame.data) < _SMALL_FRAME_BYTES
            frame.data = b""  # the parser keeps its last frame until the next one comes
        if frames and not self.frames:
            self._arrived = 0

    async def run_asgi(self) -> None:
        try:
            await super().run_asgi()
        finally:
            self._connection.enter("head")  # a time limit, since closing waits for a caller who does not read

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.await_reader(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connection.await_reader(False)

    def _hold(self, size: int) -> bool:
        if size and not self._memory and self.handshake_complete:
            self._memory = self.scope["state"]["account"].memory.another()
        return self._memory.resize(size) if self._memory else not size

    def _fail(self, code: CloseCode, reason: str) -> None:
        if not self.transport.is_closing():
            self.conn.fail(code, reason)
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.close_sent = True
            self.transport.close()
            self._connection.enter("head")
