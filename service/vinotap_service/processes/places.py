"""Shares a few helpers or threads among tenants."""

import asyncio
import time
from collections import Counter, deque
from contextvars import ContextVar

from cachetools import LRUCache

TENANT = ContextVar("tenant", default="")  # of the call that the running task serves

_LIGHT_SHARE, _BURST_SECONDS = 0.25, 0.25


class Usage:
    """Tells which tenants have lately taken more than a quarter of a core, past a first burst."""

    def __init__(self) -> None:
        self._paid_off: LRUCache[str, float] = LRUCache(1024)  # when each one's work so far amounts to that share

    def count(self, tenant: str, began: float, cpu_seconds: float) -> None:
        due = max(self._paid_off.get(tenant, 0), began) + cpu_seconds / _LIGHT_SHARE
        self._paid_off[tenant] = min(due, time.monotonic() + 2 * _BURST_SECONDS / _LIGHT_SHARE)

    def excess(self, tenant: str) -> float:
        """The seconds for which the tenant would have to rest to be within the share: one at most."""
        return max(self._paid_off.get(tenant, 0) - time.monotonic() - _BURST_SECONDS / _LIGHT_SHARE, 0)


class Places:
    """A semaphore at which tenants take turns. One tenant holds at most `each`, and the last place is for one that
    holds none."""

    def __init__(self, size: int, each: int) -> None:
        self._size, self.each = size, each
        self._held: Counter[str] = Counter()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}  # in the order of their turns

    async def take(self, tenant: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(tenant, deque()).append(turn)
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the place came at the same moment
                self.give_back(tenant)
            elif turn in (queue := self._queues.get(tenant, deque())):
                queue.remove(turn)
                if not queue:
                    del self._queues[tenant]
            raise

    def give_back(self, tenant: str) -> None:
        self._held -= Counter([tenant])
        if tenant in self._queues:
            self._queues[tenant] = self._queues.pop(tenant)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._queues:
            tenant = min(self._queues, key=self._held.__getitem__)
            held = self._held[tenant]
            if held >= self.each or self._held.total() >= self._size - bool(held):
                return
            queue = self._queues.pop(tenant)
            if not (turn := queue.popleft()).cancelled():
                turn.set_result(None)
                self._held[tenant] += 1
            if queue:
                self._queues[tenant] = queue
