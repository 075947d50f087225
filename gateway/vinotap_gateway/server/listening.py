"""Accepts connections for uvicorn, which would not see one until its TLS handshake is over."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from vinotap_gateway.server.connections import Connection, Port, PortLimits
from vinotap_gateway.server.http import HttpProtocol
from vinotap_gateway.server.websockets import WebSocketProtocol

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_FULL = b"Every connection is serving a request (--max-connections). Try again.\n"
_FULL_HEAD = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"


class BoundedServer(uvicorn.Server):
    """Serves on the one listening socket that `run` or `serve` is given. `options` are those of `uvicorn.Config`."""

    def __init__(self, app: ASGIApp, limits: PortLimits, **options: Any) -> None:
        # No compression: one read could inflate to a thousand times its size.
        options = {"ws": WebSocketProtocol, "ws_per_message_deflate": False, **options}
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, **options))
        self._port = Port(limits)
        self._listener: socket.socket | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        [self._listener] = sockets or []
        self._listener.setblocking(False)
        self._listen()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.stop_listening()
        await super().shutdown()

    def stop_listening(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None

    def _listen(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        """One for each turn of the event loop, so that a newcomer's request is read before it can be the oldest."""
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # such as too many open files
            log.warning("Cannot accept a connection: %s", error.strerror)
            asyncio.get_running_loop().remove_reader(listener.fileno())
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._listen)
            return
        accepted.setblocking(False)
        if self._port.make_room():
            self._open(accepted)
            return
        with accepted, suppress(OSError):
            if not self.config.ssl:
                accepted.send(_FULL_HEAD % len(_FULL) + _FULL)

    def _open(self, accepted: socket.socket) -> None:
        connection, tls = Connection(self._port), self.config.ssl
        state = {**self.lifespan.state, "connection": connection}

        def end(opening: asyncio.Task[object]) -> None:
            if opening.cancelled() or opening.exception():
                connection.drop()
                accepted.close()

        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.opening = asyncio.create_task(
            asyncio.get_running_loop().connect_accepted_socket(
                lambda: HttpProtocol(config=self.config, server_state=self.server_state, app_state=state),
                accepted,
                ssl=tls,
            )
        )
        connection.opening.add_done_callback(end)
