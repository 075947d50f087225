"""Helper processes, for work on a caller's input that a thread could not be made to stop."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from vinotap_service.errors import Reason, RequestError
from vinotap_service.processes.channel import Channel, Child, sendable

Tool = TypeVar("Tool")
Result = TypeVar("Result")

_SIZE = 2  # which also bounds the memory of decoded images
_WAIT_SECONDS = 0.05  # for a busy helper, before another is started
_GRACE_SECONDS = 0.25  # for an abandoned job, since most end sooner than a new helper would start
_IDLE_SECONDS = 30  # after which all helpers but one end
_BUILD_SECONDS = 300
_keys = itertools.count()


class Remote(Generic[Tool]):
    """An object that each helper builds at its first use and then keeps. With no pool, it is used on a thread."""

    def __init__(self, pool: "HelperPool | None", build: Callable[[], Tool]) -> None:
        self.key = next(_keys)
        self.build = build
        self._pool = pool

    async def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        if self._pool is None:
            return await asyncio.to_thread(lambda: method(self._local, *arguments))
        result: Result = await self._pool.run(self, method, arguments)
        return result

    def close(self) -> None:
        if self._pool:
            self._pool.forget(self.key)

    @cached_property
    def _local(self) -> Tool:
        return self.build()


@dataclass(eq=False)
class _Helper:
    child: Child
    keys: set[int] = field(default_factory=set)  # of the objects that it has built
    retirement: asyncio.TimerHandle | None = None  # set while it is idle

    async def ask(self, question: object, seconds: float) -> Any:
        self.child.send(question)
        async with asyncio.timeout(seconds):
            return await self.child.receive()


class HelperPool:
    """Each kind of work has a pool of its own, so that a template never waits behind an image."""

    def __init__(self, work: str, timeout: float) -> None:
        self._work = work
        self._timeout = timeout
        self._places = asyncio.Semaphore(_SIZE)
        self._helpers: set[_Helper] = set()
        self._idle: asyncio.LifoQueue[_Helper] = asyncio.LifoQueue()
        self._jobs: dict[asyncio.Task[Any], int] = {}  # with the key of the object that each uses

    async def run(self, remote: Remote[Any], method: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        await self._places.acquire()
        job = asyncio.create_task(self._run(remote, method, arguments))
        self._jobs[job] = remote.key
        job.add_done_callback(self._jobs.pop)
        job.add_done_callback(lambda job: self._places.release())
        try:
            answer = await asyncio.shield(job)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, job.cancel)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def forget(self, key: int) -> None:
        """A helper that is left with no object ends, which gives all of its memory back."""
        # An abandoned job runs on for a moment, and may yet hand the object to a helper or use it there.
        if job := next((job for job, used in self._jobs.items() if used == key), None):
            job.add_done_callback(lambda job: self.forget(key))
            return
        for helper in [helper for helper in self._helpers if key in helper.keys]:
            helper.keys.remove(key)
            helper.child.send(key)
            if helper.retirement and not helper.keys:
                self._end(helper)

    async def _run(
        self, remote: Remote[Any], method: Callable[..., object], arguments: tuple[object, ...], retry: bool = True
    ) -> Any:
        helper, answered = await self._take(), False
        retry = retry and bool(helper.keys)  # a helper that was idle may have died just before this job
        try:
            if remote.key not in helper.keys:  # building is our own work, so it does not use up the caller's time
                helper.keys.add(remote.key)
                await helper.ask((remote.key, remote.build, bool, ()), _BUILD_SECONDS)
            answer, answered = await helper.ask((remote.key, None, method, arguments), self._timeout), True
            return answer
        except TimeoutError:
            message = f"{self._work} took longer than {self._timeout:g} s (--prepare-timeout)."
            return RequestError(Reason.LIMIT_EXCEEDED, message)
        except EOFError as error:
            if not retry:
                return RequestError(Reason.INTERNAL, f"{self._work} failed: {error}.")
        finally:
            if answered and helper.keys:
                helper.retirement = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, helper)
                self._idle.put_nowait(helper)
            else:
                self._end(helper)
        return await self._run(remote, method, arguments, retry=False)

    async def _take(self) -> _Helper:
        with suppress(TimeoutError):
            while self._helpers or not self._idle.empty():
                async with asyncio.timeout(_WAIT_SECONDS):
                    helper = await self._idle.get()
                if helper.child.is_open and helper.retirement:
                    helper.retirement.cancel()
                    helper.retirement = None
                    return helper
                self._end(helper)
        self._helpers.add(helper := _Helper(await Child.start("helper", f"{__name__}:serve")))
        return helper

    def _retire(self, helper: _Helper) -> None:
        if len(self._helpers) > 1:
            self._end(helper)

    def _end(self, helper: _Helper) -> None:
        self._helpers.discard(helper)
        helper.child.kill()


@dataclass(frozen=True)
class Helpers:
    """With no pools, the work is done on threads. That suits input that is the operator's own."""

    templates: HelperPool | None = None
    grammars: HelperPool | None = None
    images: HelperPool | None = None
    documents: HelperPool | None = None
    recordings: HelperPool | None = None

    @classmethod
    def in_processes(cls, timeout: float) -> "Helpers":
        work = "Rendering the chat template", "Compiling the grammar", "Decoding an image"
        return cls(*(HelperPool(one, timeout) for one in (*work, "Reading a document", "Decoding a recording")))


def serve(channel: Channel) -> None:
    """The loop of a helper process. A key alone drops that object."""
    builders: dict[int, Remote[Any]] = {}
    while True:
        if isinstance(message := channel.receive(), int):
            builders.pop(message, None)
            continue
        key, build, method, arguments = message
        try:
            channel.send(method(builders.setdefault(key, Remote(None, build))._local, *arguments))
        except Exception as error:
            channel.send(sendable(error, request_id="unknown"))  # with an id, the log leaves out the error's text
        del message, arguments
