"""A child process that runs one function, and the socket over which it exchanges pickled messages with its parent."""

import asyncio
import logging
import os
import pickle
import pkgutil
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, Self

from vinotap_service import logs
from vinotap_service.errors import Reason, RequestError, StartupError, gist
from vinotap_service.isolation import forbid_torch
from vinotap_service.processes import children

log = logging.getLogger("vinotap_service.processes")

_LENGTH = struct.Struct("!Q")
_endings = ThreadPoolExecutor(thread_name_prefix="endings")  # so that a kill waits behind no other work


class Channel:
    """The child's end. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending, suppress(ConnectionError):  # the parent is gone, which `receive` reports
            self._connection.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Raises EOFError once the parent has closed its end."""
        return pickle.load(self._incoming)

    def close(self) -> None:
        self._incoming.close()
        self._connection.close()


class Child:
    """The parent's end, on its event loop."""

    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, end: Callable[[], int]):
        self.pid = pid
        self._reader, self._writer = reader, writer
        self._end = end
        self._ended: asyncio.Future[int] | None = None

    @classmethod
    async def start(cls, role: str, function: str, *inherit: int) -> Self:
        """`function` is "module:name", so that the parent need not import it. It is called with a Channel.

        An error that it raises is its last message.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            arguments = function, str(theirs.fileno()), *logs.configuration(), role
            process = children.spawn(__name__, *arguments, inherit=[theirs.fileno(), *inherit], apart=True)

        def end() -> int:
            with process:
                process.kill()
            return process.returncode

        return cls(process.pid, reader, writer, end)

    @property
    def is_open(self) -> bool:
        return not (self._ended or self._reader.at_eof())

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(pickle.dumps(message))

    async def receive(self) -> Any:
        """Raises EOFError, which says how the process ended."""
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self.kill()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise EOFError(f"its process {how}")

    def kill(self) -> "asyncio.Future[int]":
        """The process ends whether or not the result, its exit status, is awaited."""
        if not self._ended:
            self._writer.transport.abort()
            self._ended = self._begin_ending()
        return asyncio.shield(self._ended)

    def _begin_ending(self) -> "asyncio.Future[int]":
        return asyncio.get_running_loop().run_in_executor(_endings, self._end)


def sendable(error: Exception, request_id: str = "") -> RequestError | StartupError:
    """Logs an unexpected error where its traceback is. The parent may not be able to unpickle a library's own."""
    if isinstance(error, RequestError | StartupError):
        return error
    log.error("A child process met an error", exc_info=error, extra={"request_id": request_id})
    return RequestError(Reason.INTERNAL, f"The service failed: {gist(error)}.")


def run_child(function: str, channel: Channel) -> None:
    try:
        with suppress(EOFError, ConnectionResetError, pickle.UnpicklingError):  # the parent is gone
            pkgutil.resolve_name(function)(channel)
    except Exception as error:
        log.debug("The cause:", exc_info=True)
        channel.send(sendable(error))


def _main(function: str, descriptor: str, level: str, style: str, role: str) -> NoReturn:
    # A SIGTERM to all of the service's processes must leave its children to finish the streams that it drains.
    # Not SIG_IGN, which their own children would inherit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    children.follow_parent(signal.SIGKILL)
    forbid_torch()
    logs.set_up_logs(level, style, role)
    run_child(function, Channel(socket.socket(fileno=int(descriptor))))
    os._exit(0)  # a thread may be deep in OpenVINO, where it cannot be torn down


if __name__ == "__main__":
    _main(*sys.argv[1:])
