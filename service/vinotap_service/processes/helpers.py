"""Helper processes, for work on a caller's input that a thread could not be made to stop."""

import asyncio
import itertools
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from vinotap_service.errors import Reason, RequestError
from vinotap_service.processes.forkserver import Build, ForkServer, Holder, Work
from vinotap_service.processes.places import TENANT, Places, Usage
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

Tool = TypeVar("Tool")
Result = TypeVar("Result")

JOB_BYTES = 1024 * MIB
LOW_PRIORITY = 10  # as a nice value: a tenth of a core that the engine wants too

_SIZE, _EACH = 4, 2  # jobs at once in a pool, and of one tenant
_SHORT_SECONDS = 0.1  # of CPU time, after which a job goes on at low priority
_PATIENCE = 20  # times its CPU time, a job may take by the clock: at low priority it may get a tenth of a core
_WAIT_SECONDS = 0.05  # for a busy helper whose objects have state
_GRACE_SECONDS = 0.25  # for an abandoned job, since most end by then and their helper can stay
_IDLE_SECONDS = 30  # after which all helpers but one end
_RETRY_SECONDS = 1
_CANNOT_START = "Helper processes cannot be started."
_START_ERRORS = OSError, EOFError, psutil.Error
_keys = itertools.count()


class OutOfMemoryError(RequestError):
    pass


class Remote(Generic[Tool]):
    """An object that is built at its first use, and that helpers then keep. With no pool, it is used on a thread.

    `build` must not work on a caller's input. If it holds some, set `has_input`: then only the helpers that are called
    get it, and not the fork server. A call may take `memory` bytes.
    """

    def __init__(
        self, pool: "HelperPool | None", build: Callable[[], Tool], memory: int = JOB_BYTES, has_input: bool = False
    ) -> None:
        self.key = next(_keys)
        self.build = build
        self.memory = memory
        self._pool, self._has_input = pool, has_input

    async def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        if self._pool is None:
            return await asyncio.to_thread(lambda: method(self._local, *arguments))
        work = Work(self.key, method, arguments, self.memory)
        result: Result = await self._pool.run(Build(self.key, self.build, self._has_input), work)
        return result

    def close(self) -> None:
        if self._pool:
            self._pool.forget(self.key)

    @cached_property
    def _local(self) -> Tool:
        return self.build()


@dataclass(eq=False)
class _Helper:
    process: Holder
    is_lowered: bool = False  # for good, since only root may raise a priority
    retirement: asyncio.TimerHandle | None = None  # set while it is idle
    _cpu_seconds: float = 0

    def cpu_seconds(self) -> float:
        """The last that it had, once it has ended."""
        with suppress(psutil.Error):
            self._cpu_seconds = sum(psutil.Process(self.process.child.pid).cpu_times()[:2])
        return self._cpu_seconds

    async def until_used(self, cpu_seconds: float) -> None:
        while (left := cpu_seconds - self.cpu_seconds()) > 0:
            await asyncio.sleep(min(max(left, 0.01), 1))  # with several threads, CPU time outruns the clock

    async def lower_priority(self, at_cpu_seconds: float) -> None:
        await self.until_used(at_cpu_seconds)
        self.is_lowered, pid = True, self.process.child.pid
        with suppress(OSError):  # it has ended, or the kernel has no autogroups
            os.setpriority(os.PRIO_PGRP, pid, LOW_PRIORITY)
            while True:
                with suppress(BlockingIOError):  # Linux takes ten such changes a second
                    Path(f"/proc/{pid}/autogroup").write_text(str(LOW_PRIORITY))
                    return
                await asyncio.sleep(_SHORT_SECONDS)


class HelperPool:
    """Each kind of work has a pool of its own, so that a template never waits behind an image.

    `timeout` is a job's CPU time, so that a busy machine makes a job slow but does not fail it.
    With `has_state`, an object goes on from where its last call ended, which another helper would have to catch up on.
    """

    def __init__(self, work: str, timeout: float, has_state: bool = False) -> None:
        self.on_change: Callable[[], object] = lambda: None  # of `is_broken`
        self._work, self._timeout, self._has_state = work, timeout, has_state
        self._places = Places(_SIZE, _EACH)
        self._server: ForkServer | None = None
        self._forking = asyncio.Lock()
        self._helpers: set[_Helper] = set()
        self._idle: list[_Helper] = []  # the one that worked last is last
        self._jobs: dict[asyncio.Task[Any], int] = {}  # with the key of the object that each uses
        self._chores: set[asyncio.Task[None]] = set()
        self._recovery: asyncio.Task[None] | None = None
        self._usage = Usage()

    @property
    def is_broken(self) -> bool:
        return self._recovery is not None

    async def run(self, build: Build, work: Work) -> Any:
        await self._places.take(tenant := TENANT.get())
        job = self._begin(self._run(build, work, tenant), build.key)
        job.add_done_callback(lambda job: self._places.give_back(tenant))
        try:
            answer = await asyncio.shield(job)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, job.cancel)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def forget(self, key: int) -> None:
        """A process that is left with no object ends, which gives all of its memory back."""
        # An abandoned job runs on for a moment, and may yet hand the object to a helper or use it there.
        if job := next((job for job, used in self._jobs.items() if used == key), None):
            job.add_done_callback(lambda job: self.forget(key))
            return
        for helper in list(self._helpers):
            helper.process.forget(key)
            if helper.retirement and not helper.process.keys:
                self._end(helper)
        if self._server:
            self._server.forget(key)
        self._stop_if_unused()

    def _begin(self, coroutine: Any, key: int) -> asyncio.Task[Any]:
        self._jobs[job := asyncio.create_task(coroutine)] = key
        job.add_done_callback(self._jobs.pop)
        return job

    async def _run(self, build: Build, work: Work, tenant: str, retry: bool = True) -> Any:
        is_heavy = self._usage.excess(tenant) > 0  # then its job has low priority from the start
        helper = await self._take_idle(build.key, is_heavy)
        retry = retry and helper is not None  # one that was idle may have died just before this job
        if helper is None:
            # Shielded, or callers with short deadlines would each begin the building and none would finish it.
            forking = self._begin(self._fork(build), build.key)
            try:
                helper = await asyncio.shield(forking)
            except asyncio.CancelledError:
                forking.add_done_callback(self._keep_unclaimed)
                raise
            if isinstance(helper, Exception):
                return helper
        is_sound = False
        try:
            # Building is our own work, so it does not use up the caller's time.
            answer = await helper.process.build(build) or await self._ask(helper, work, tenant, is_heavy)
            is_sound = not isinstance(answer, MemoryError)
            return answer if is_sound else self._out_of_memory(work)
        except TimeoutError:
            message = f"{self._work} took longer than {self._timeout:g} s (--prepare-timeout)."
            return RequestError(Reason.LIMIT_EXCEEDED, message)
        except EOFError as error:
            if await helper.process.child.kill() == -signal.SIGABRT:  # as Rust does when it is refused memory
                return self._out_of_memory(work)
            if not retry:
                return RequestError(Reason.INTERNAL, f"{self._work} failed: {error}.")
        finally:
            (self._keep if is_sound and helper.process.keys else self._end)(helper)
        return await self._run(build, work, tenant, retry=False)

    async def _ask(self, helper: _Helper, work: Work, tenant: str, is_heavy: bool) -> Any:
        began, used = time.monotonic(), helper.cpu_seconds()
        lowering = asyncio.create_task(helper.lower_priority(0 if is_heavy else used + _SHORT_SECONDS))
        limit = asyncio.timeout(None)

        async def expire() -> None:
            await helper.until_used(used + self._timeout)
            limit.reschedule(0)

        expiring = asyncio.create_task(expire())
        try:
            async with limit:
                return await helper.process.ask(work, _PATIENCE * self._timeout)
        finally:
            expiring.cancel()
            lowering.cancel()
            self._usage.count(tenant, began, helper.cpu_seconds() - used)

    def _out_of_memory(self, work: Work) -> RequestError:
        message = f"{self._work} needs more than the {work.memory // MIB} MiB of memory that it may take."
        return OutOfMemoryError(Reason.LIMIT_EXCEEDED, message)

    async def _take_idle(self, key: int, is_heavy: bool) -> _Helper | None:
        if self._has_state and self._helpers and not self._idle:
            await asyncio.sleep(_WAIT_SECONDS)
        for helper in [one for one in self._idle if not one.process.child.is_open]:
            self._end(helper)
        usable = [one for one in reversed(self._idle) if is_heavy or self._has_state or not one.is_lowered]
        if not usable:
            return None
        helper = max(usable, key=lambda one: (key in one.process.keys, one.is_lowered and not self._has_state))
        self._wake(helper)
        return helper

    async def _fork(self, build: Build) -> _Helper | Exception:
        async with self._forking:
            for _ in range(0 if self.is_broken else 2):  # the fork server may have died while it was idle
                try:
                    return await self._try_fork(build)
                except _START_ERRORS as error:
                    log.warning("A helper process could not be started: %s", error)
            if not self._recovery:
                self._recovery = asyncio.create_task(self._recover())
                self.on_change()
        return RequestError(Reason.OVERLOADED, f"{_CANNOT_START} Try again.")

    async def _try_fork(self, build: Build | None) -> _Helper | Exception:
        try:
            server = self._server = self._server or await ForkServer.start()
            if build and not build.has_input and (error := await server.build(build)):
                return error
            self._helpers.add(helper := _Helper(await server.fork()))
            return helper
        except _START_ERRORS as error:
            if not self._helpers or isinstance(error, TimeoutError) or not (self._server and server.child.is_open):
                self._stop_server()
            raise

    async def _recover(self) -> None:
        helper = None
        while not isinstance(helper, _Helper):
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(*_START_ERRORS):
                async with self._forking:
                    helper = await self._try_fork(None)
        log.info("Helper processes can be started again")
        self._end(helper)
        self._recovery = None
        self.on_change()

    def _keep_unclaimed(self, forking: asyncio.Task[Any]) -> None:
        if not forking.cancelled() and isinstance(helper := forking.result(), _Helper):
            self._keep(helper)

    def _keep(self, helper: _Helper) -> None:
        helper.retirement = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, helper)
        self._idle.append(helper)
        if len(self._helpers) > _SIZE:
            self._end(self._idle[0])

    def _wake(self, helper: _Helper) -> None:
        if helper.retirement:
            helper.retirement.cancel()
            helper.retirement = None
            self._idle.remove(helper)

    def _retire(self, helper: _Helper) -> None:
        if len(self._helpers) > 1 or (helper.is_lowered and not self._has_state):
            self._end(helper)

    def _end(self, helper: _Helper) -> None:
        self._wake(helper)
        self._helpers.discard(helper)
        helper.process.child.kill()
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if self._server and not (self._server.keys or self._helpers or self._forking.locked()):
            self._stop_server()

    def _stop_server(self) -> None:
        if server := self._server:
            self._server = None
            self._chores.add(stopping := asyncio.create_task(server.stop()))
            stopping.add_done_callback(self._chores.discard)


@dataclass(frozen=True)
class Helpers:
    """With no pools, the work is done on threads. That suits input that is the operator's own."""

    templates: HelperPool | None = None
    grammars: HelperPool | None = None
    images: HelperPool | None = None
    documents: HelperPool | None = None
    texts: HelperPool | None = None
    recordings: HelperPool | None = None

    @classmethod
    def in_processes(cls, timeout: float) -> "Helpers":
        work = "Rendering the chat template", "Compiling the grammar", "Decoding an image", "Reading a document"
        pools = [HelperPool(one, timeout) for one in (*work, "Tokenizing a text")]
        pools.append(HelperPool("Decoding a recording", timeout, has_state=True))
        return cls(*pools)

    @property
    def failure(self) -> str:
        """Why requests cannot be served, or "". A broken pool tries again each second by itself."""
        return _CANNOT_START if any(pool and pool.is_broken for pool in vars(self).values()) else ""

    def watch(self, callback: Callable[[], object]) -> None:
        """It is called whenever `failure` may have changed."""
        for pool in filter(None, vars(self).values()):
            pool.on_change = callback
