"""A process that builds what helpers work with, and forks them. So a killed helper is replaced in milliseconds.

The fork server never works on a caller's input, and has neither gRPC nor OpenVINO, which do not survive a fork.
"""

import asyncio
import ctypes
import gc
import os
import resource
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Self

import psutil

from vinotap_service.processes.channel import Channel, Child, sendable

_BUILD_SECONDS = 300
_PR_SET_PDEATHSIG = 1


class Build(NamedTuple):
    """Answered with None, or an error."""

    key: int
    build: Callable[[], object]
    has_input: bool = False  # a caller's, which the fork server must not get


class Forget(NamedTuple):
    """Not answered."""

    key: int


class Work(NamedTuple):
    """For a helper. Answered with the result, or an error."""

    key: int
    method: Callable[..., object]
    arguments: tuple[object, ...]
    memory: int  # the bytes that it may take


class _Fork(NamedTuple):
    """Answered with the helper's pid, or an error."""

    carrier: int  # the descriptor of a socket, over which the helper's own socket has been sent


class _Reap(NamedTuple):
    """Answered with the exit status."""

    pid: int


class Holder:
    """A process that keeps built objects, as the service sees it."""

    def __init__(self, child: Child, keys: set[int]) -> None:
        self.child = child
        self.keys = keys

    async def ask(self, question: object, seconds: float = _BUILD_SECONDS) -> Any:
        self.child.send(question)
        async with asyncio.timeout(seconds):
            return await self.child.receive()

    async def build(self, order: Build) -> Exception | None:
        if order.key in self.keys:
            return None
        self.keys.add(order.key)
        error: Exception | None = await self.ask(order)
        if error:
            self.keys.discard(order.key)
        return error

    def forget(self, key: int) -> None:
        if key in self.keys:
            self.keys.remove(key)
            self.child.send(Forget(key))


class ForkServer(Holder):
    """Its helpers end with it."""

    def __init__(self, child: Child, carrier: socket.socket, their_carrier: int) -> None:
        super().__init__(child, set())
        self._carrier, self._their_carrier = carrier, their_carrier
        self._asking = asyncio.Lock()

    @classmethod
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                return cls(await Child.start("helper", f"{__name__}:serve", theirs.fileno()), ours, theirs.fileno())
            except BaseException:
                ours.close()
                raise

    async def ask(self, question: object, seconds: float = _BUILD_SECONDS) -> Any:
        """Do not cancel it: the next question would get this one's answer."""
        async with self._asking:
            return await super().ask(question, seconds)

    async def fork(self) -> Holder:
        """Raises OSError or EOFError."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                socket.send_fds(self._carrier, [b"."], [theirs.fileno()])
                theirs.close()
                keys = set(self.keys)
                if isinstance(pid := await self.ask(_Fork(self._their_carrier)), Exception):
                    raise OSError(str(pid))
                helper = _Forked(psutil.Process(pid), reader, writer, lambda: self._reap(pid))
                await helper.receive()  # it has a session of its own by now
            except BaseException:
                writer.close()
                raise
        holder = Holder(helper, keys)
        for key in keys - self.keys:  # forgotten during the fork
            holder.forget(key)
        return holder

    async def stop(self) -> None:
        async with self._asking:  # it first reaps the helpers that have been killed
            self._carrier.close()
            await self.child.kill()

    async def _reap(self, pid: int) -> int:
        with suppress(EOFError, TimeoutError):
            return int(await self.ask(_Reap(pid)))
        return -signal.SIGKILL


class _Forked(Child):
    def __init__(
        self,
        process: psutil.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        reap: Callable[[], Coroutine[None, None, int]],
    ) -> None:
        super().__init__(process.pid, reader, writer, int)
        self._process, self._reap = process, reap

    def _begin_ending(self) -> "asyncio.Future[int]":
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        return asyncio.create_task(self._reap())


def serve(channel: Channel) -> None:
    """The fork server's loop."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of its parent's threads
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # libraries abort when they are refused memory
    _serve(channel, {})


def _serve(channel: Channel, objects: dict[int, object]) -> NoReturn:
    while True:
        if isinstance(message := channel.receive(), Forget):
            objects.pop(message.key, None)
            continue
        try:
            channel.send(_answer(message, channel, objects))
        except MemoryError:
            channel.send(MemoryError())
        except Exception as error:
            channel.send(sendable(error, request_id="unknown"))  # with an id, the log leaves out the error's text
        del message


def _answer(message: object, channel: Channel, objects: dict[int, object]) -> object:
    match message:
        case Build(key, build):
            objects[key] = build()
        case Work(key, method, arguments, memory):
            return _within(memory, lambda: method(objects[key], *arguments))
        case _Fork(carrier):
            return _fork(carrier, channel, objects)
        case _Reap(pid):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return None


def _fork(carrier: int, channel: Channel, objects: dict[int, object]) -> int:
    with socket.socket(fileno=os.dup(carrier)) as incoming:
        _, [descriptor], _, _ = socket.recv_fds(incoming, 1, 1)
    with socket.socket(fileno=descriptor) as connection:
        if pid := os.fork():
            return pid
        try:
            # The kernel ends it with the fork server, which a thread could not do while a library holds the GIL.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.setsid()  # Linux shares the CPU among sessions first, so its priority needs one
            channel.close()
            gc.freeze()  # a collection would copy every page that it shares
            (own := Channel(connection)).send(None)
            _serve(own, objects)
        finally:
            os._exit(1)


def _within(memory: int, work: Callable[[], object]) -> object:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = psutil.Process().memory_info().data + memory, *before
    resource.setrlimit(resource.RLIMIT_DATA, (min(one for one in limits if one != resource.RLIM_INFINITY), before[1]))
    try:
        return work()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
