"""Has the workers on one device take turns, so that their thread pools do not fight over its cores."""

import asyncio
import math
import time
from typing import Protocol

_QUANTUM_SECONDS = 0.06  # long enough to pay for a switch, short enough for streams to look smooth
_OVERRUN_SECONDS = 1.0  # after which the others go on beside a worker that is in a long step, or frozen
_URGENT_WEIGHT = 5  # the most urgent worker's share, against 1 for each other
_BULK_WEIGHT = 1 / 4  # for a worker that has only bulk jobs
NOT_URGENT = (0, math.inf)

Urgency = tuple[int, float]  # a negated priority and a deadline; lower is more urgent


class Contender(Protocol):
    @property
    def urgency(self) -> Urgency: ...

    @property
    def has_jobs(self) -> bool: ...

    def grant_turn(self, seconds: float) -> None: ...


class Turns:
    """Weighted fair queueing: the next turn goes to the worker that has been charged the least time.

    A worker with no rival keeps its turn for good, so that a lone model pays nothing for this.
    """

    def __init__(self) -> None:
        self._charged: dict[Contender, float] = {}  # for those that hold or want a turn
        self._waiting: list[Contender] = []
        self._holder: Contender | None = None
        self._began = 0.0
        self._overrun: asyncio.TimerHandle | None = None  # None while the holder's turn has no end

    def yielded(self, worker: Contender, has_work: bool) -> None:
        if worker is self._holder:
            self._end_turn(worker)
        if worker in self._waiting:
            self._waiting.remove(worker)
        if has_work:
            rivals = [self._charged[one] for one in (self._holder, *self._waiting) if one]
            self._charged.setdefault(worker, min(rivals or self._charged.values(), default=0))
            self._waiting.append(worker)
        else:
            self._charged.pop(worker, None)
        self._dispatch()

    def slowdown(self, worker: Contender, urgency: Urgency) -> float:
        """How many times longer a worker's steps would take beside the busy others, with a job of this urgency."""
        rivals = [one for one in self._charged if one is not worker and one.has_jobs]
        urgencies = [min(worker.urgency, urgency), *(rival.urgency for rival in rivals)]
        weights = [_weight(one, urgencies) for one in urgencies]
        return sum(weights) / weights[0]

    def _dispatch(self) -> None:
        if self._holder is None and self._waiting:
            self._holder = min(self._waiting, key=lambda one: (self._charged[one], one.urgency))
            self._waiting.remove(self._holder)
            self._grant(self._holder, _QUANTUM_SECONDS if self._waiting else math.inf)
        elif self._holder and self._waiting and not self._overrun:
            self._grant(self._holder, 0)

    def _grant(self, worker: Contender, seconds: float) -> None:
        worker.grant_turn(seconds)
        self._began = time.monotonic()
        if seconds < math.inf:
            self._overrun = asyncio.get_running_loop().call_later(seconds + _OVERRUN_SECONDS, self._go_on, worker)

    def _go_on(self, overrunning: Contender) -> None:
        self._end_turn(overrunning)
        self._dispatch()

    def _end_turn(self, worker: Contender) -> None:
        if self._overrun:
            self._overrun.cancel()
        weight = _weight(worker.urgency, [one.urgency for one in self._charged])
        self._charged[worker] += (time.monotonic() - self._began) / weight
        self._holder = self._overrun = None


def _weight(urgency: Urgency, all_: list[Urgency]) -> float:
    if urgency[0] > NOT_URGENT[0]:
        return _BULK_WEIGHT
    return _URGENT_WEIGHT if urgency == min(all_) < NOT_URGENT else 1
