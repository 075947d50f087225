"""uvicorn's HTTP protocol, with bounds on headers, pipelining, and bytes that no request reads."""

import asyncio
import time
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from vinotap_gateway.server.connections import Connection, Port

_HEAD_BYTES, _MOST_HEADERS = 64 * 1024, 256
_MOST_PIPELINED = 16
_SLOW_READ_SECONDS = 0.005  # a read takes this long only if it is full of tiny chunks
_READ_SECONDS_A_BYTE = 1e-9  # what a read costs before it reaches the parser
_TOO_LARGE = f"The request's headers are more than {_MOST_HEADERS}, or larger than {_HEAD_BYTES // 1024} KiB.\n"


class _StopParsingError(Exception):
    """The parser can be stopped only by an error in a callback."""


class _Flow(FlowControl):
    _is_resting = False

    def rest(self, seconds: float) -> None:
        if seconds:
            self.pause_reading()
            self._is_resting = True
            asyncio.get_running_loop().call_later(seconds, self._wake)

    def resume_reading(self) -> None:
        if not self._is_resting:
            super().resume_reading()

    def _wake(self) -> None:
        self._is_resting = False
        if not self._transport.is_closing():
            self.resume_reading()


class HttpProtocol(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connection: Connection = self.app_state["connection"]
        self.app = partial(_pace_keyless, self.app, self._connection.port)
        self._unanswered: list[RequestResponseCycle] = []
        self._unparsed = 0  # bytes since the parser last gave something that it had gathered
        self._head_bytes = 0
        self._is_midway = False  # through a request's bytes
        self._is_deaf = False
        self._is_upgraded = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection.transport, self.flow = transport, _Flow(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.forget()
        for cycle in self._unanswered:  # uvicorn tells only the last of them
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        began, is_wasted = time.thread_time(), self._is_deaf or (self._is_midway and self._is_answered())
        if not self._is_deaf:
            self._is_midway = True
            self._unparsed += len(data)
            super().data_received(data)
        if self._is_upgraded or self.transport.is_closing():
            return
        if self._unparsed > _HEAD_BYTES:
            self._refuse_head()
        self._update_phase()
        if (seconds := time.thread_time() - began) > _SLOW_READ_SECONDS or is_wasted:
            self.flow.rest(self._connection.port.wasted_seconds.spend(seconds + len(data) * _READ_SECONDS_A_BYTE))

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= _MOST_PIPELINED:
            # The last reply says "Connection: close", upon which a client sends the remaining requests again.
            self._unanswered[-1].keep_alive, self._is_deaf, self._unparsed = False, True, 0
            raise _StopParsingError
        super().on_message_begin()
        self._is_midway, self._head_bytes = True, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        if len(self.headers) >= _MOST_HEADERS or len(self.url) + self._head_bytes > _HEAD_BYTES:
            self._refuse_head()
            raise _StopParsingError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed, before = 0, self.cycle
        self._connection.enter("busy")
        super().on_headers_complete()
        if self.cycle is not before:
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed, self._is_midway = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        super().on_response_complete()
        self._unset_keepalive_if_required()  # the connection keeps its own time
        self._update_phase()

    def handle_websocket_upgrade(self) -> None:
        if self._unanswered:  # their replies would be written into the socket's frames
            self._connection.drop()
            return
        self._is_upgraded = True
        super().handle_websocket_upgrade()

    def send_400_response(self, msg: str) -> None:
        if not self._is_deaf:
            super().send_400_response(msg)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.await_reader(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connection.await_reader(False)

    def _is_answered(self) -> bool:
        """Whether the body that is arriving belongs to a request that has its reply."""
        return bool(self.cycle and self.cycle.response_complete and self.cycle.scope is self.scope)

    def _update_phase(self) -> None:
        self._connection.enter("busy" if self._unanswered else "head" if self._is_midway else "idle")

    def _refuse_head(self) -> None:
        """The connection stays until its deadline, since closing on unread bytes could destroy the reply."""
        self._is_deaf, self._unparsed = True, 0
        if self._unanswered:
            self._connection.drop()
            return
        head = f"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: {len(_TOO_LARGE)}"
        self.transport.write(f"{head}\r\ncontent-type: text/plain\r\n\r\n{_TOO_LARGE}".encode())


async def _pace_keyless(app: ASGIApp, port: Port, scope: Scope, receive: Receive, send: Send) -> None:
    """Delays replies to a flood of requests without a key, so that it takes little of the event loop."""

    async def paced(message: Message) -> None:
        if "status" in message and scope["state"].get("tenant") is None and (wait := port.keyless_replies.spend(1)):
            await asyncio.sleep(wait)
        await send(message)

    await app(scope, receive, paced)
