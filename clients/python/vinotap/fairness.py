"""How the gateway and the service share room and time among tenants. A client has no use for it."""

import asyncio
import contextvars
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_CORE_SHARE = 0.25  # of one core, for a tenant's work in threads
_CORE_BURST_SECONDS = 1  # of work, before that share applies
_SLICE_SECONDS = 0.01

_threads = ThreadPoolExecutor(32, "lane")
_job: contextvars.ContextVar["_Job | None"] = contextvars.ContextVar("job", default=None)


class Pace:
    """A token bucket that goes into debt: it refuses nothing, and tells how long to wait."""

    def __init__(self, rate: float, burst: float, longest_wait: float) -> None:
        self._rate = rate
        self._burst_seconds = burst / rate
        self._longest_wait = longest_wait
        self._paid_at = float("-inf")

    def spend(self, amount: float) -> float:
        now = time.monotonic()
        paid_at = max(self._paid_at, now - self._burst_seconds) + amount / self._rate
        self._paid_at = min(paid_at, now + self._longest_wait)
        return max(self._paid_at - now, 0)


class Shares:
    """Room of which a tenant may hold as much as it leaves free, so that there is always some for the next tenant.

    The tenant "" is everyone, on a server without keys, and may hold it all. A tenant's only holding is never refused.
    """

    def __init__(self, total: int) -> None:
        self._free = total
        self._held: Counter[str | None] = Counter()
        self.overdrafts: set[Holding] = set()

    def change(self, tenant: str | None, before: int, after: int) -> bool:
        held, free = self._held[tenant] + after - before, self._free - after + before
        if after > before and held > after and free < (0 if tenant == "" else held):
            return False
        self._held[tenant], self._free = held, free
        if not held:
            del self._held[tenant]
        return True


class Holding:
    """One request's part of `Shares`, which it gives back at the end of the context."""

    def __init__(self, shares: Shares, tenant: str | None) -> None:
        self._shares = shares
        self._tenant = tenant
        self.size = 0
        self._granted = 0  # less than its size during an overdraft

    def another(self) -> "Holding":
        return Holding(self._shares, self._tenant)

    def resize(self, size: int) -> bool:
        if is_granted := self._shares.change(self._tenant, self._granted, size):
            self.size = self._granted = size
            self._shares.overdrafts.discard(self)
        return is_granted

    def overdraw(self, size: int) -> None:
        """As `resize`, but goes past the tenant's share if it must. That takes no room from other tenants."""
        self.resize(0)
        if not self.resize(size):
            self._shares.overdrafts.add(self)
            self.size = size

    def settle(self) -> bool:
        """Moves the tenant's overdrafts into its share. False if they do not all fit yet."""
        return all(one.resize(one.size) for one in list(self._shares.overdrafts) if one._tenant == self._tenant)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0)


class Lane:
    """Runs one tenant's long work off the event loop: a job at a time, and on a share of a core.

    A thread still competes for the GIL and cannot be killed, so a job's long loops must call `checkpoint`.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._pace = Pace(_CORE_SHARE, _CORE_BURST_SECONDS, longest_wait=10)

    async def run(self, work: Callable[[], Result]) -> Result:
        async with self._turn:
            job, context = _Job(self._pace), contextvars.copy_context()
            running = asyncio.get_running_loop().run_in_executor(_threads, context.run, job.run, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                job.abandoned.set()
                await asyncio.gather(running, return_exceptions=True)  # else leaving would buy another thread
                raise
            finally:
                del running  # with an error it would form a cycle, and keep the work's input until a collection


def checkpoint() -> None:
    """In a lane's job, rests if the tenant is over its share, and ends the job if its caller has left."""
    if (job := _job.get()) and time.monotonic() > job.due:
        job.rest()


def paced(items: Iterable[Item]) -> Iterator[Item]:
    """The items, with a checkpoint before each."""
    for item in items:
        checkpoint()
        yield item


class _Job:
    def __init__(self, pace: Pace) -> None:
        self.abandoned = threading.Event()
        self.due = 0.0
        self._pace = pace
        self._charged = 0.0

    def run(self, work: Callable[[], Result]) -> Result:
        _job.set(self)
        self._charged = time.thread_time()
        try:
            self.rest()
            return work()
        finally:
            self._charge()

    def rest(self) -> None:
        if self.abandoned.wait(self._charge()):
            raise asyncio.CancelledError  # not an Exception, so that no handler of bad input takes it
        self.due = time.monotonic() + _SLICE_SECONDS

    def _charge(self) -> float:
        before, self._charged = self._charged, time.thread_time()
        return self._pace.spend(self._charged - before)
