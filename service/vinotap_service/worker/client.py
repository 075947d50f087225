"""The service's side of a worker: submits jobs, routes their updates, and kills a worker that hangs."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from vinotap_service.engine.job import BaseJob, Failed, Job, Started, Update
from vinotap_service.errors import Reason, RequestError
from vinotap_service.processes.channel import Child
from vinotap_service.processes.children import frozen_after
from vinotap_service.worker import protocol
from vinotap_service.worker.turns import NOT_URGENT, Turns, Urgency

Inbox = asyncio.Queue[tuple[Any, Update]]  # each update with its job

_BACKLOG = 1024  # updates that a reader may be behind, before its job pauses
_TICK_SECONDS = 0.5


@dataclass(slots=True)
class Submission:
    id: int
    job: Job  # or another task's
    inbox: Inbox
    at: float
    started: bool = False
    paused: bool = False


class EngineClient:
    """Use it from the event loop only. Each job's updates go to the inbox that it was submitted with."""

    def __init__(
        self,
        name: str,
        child: Child,
        ready: protocol.Ready,
        turns: Turns,
        stall_timeout: float,
        count_preemptions: Callable[[int], None],
    ) -> None:
        self.pid = child.pid
        self.costs = ready.costs
        self.last_step = protocol.Step([], [], 0, 0)
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why the worker is gone
        self._name = name
        self._child = child
        self._turns = turns
        self._count_preemptions = count_preemptions
        self._ids = itertools.count(1)
        self._by_id: dict[int, Submission] = {}
        self._by_job: dict[BaseJob, Submission] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._closed_by: RequestError | None = None
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch(stall_timeout))]

    @property
    def active(self) -> list[Submission]:
        return [one for one in self._by_id.values() if not one.paused]

    @property
    def has_jobs(self) -> bool:
        return bool(self.active)

    @property
    def urgency(self) -> Urgency:
        return min((urgency_of(one.job) for one in self.active), default=NOT_URGENT)

    @property
    def running_requests(self) -> int:
        return len({self._by_id[id_].inbox for id_ in self.last_step.running if id_ in self._by_id})

    @property
    def queue_delay(self) -> float:
        return max((time.monotonic() - one.at for one in self._by_id.values() if not one.started), default=0)

    def slowdown(self, job: Job) -> float:
        """How many times longer the job would take than on a device of its own."""
        return self._turns.slowdown(self, urgency_of(job))

    def submit(self, job: BaseJob, inbox: Inbox) -> None:
        self._require_open()
        one = Submission(next(self._ids), cast(Job, job), inbox, time.monotonic())
        self._by_job[job] = self._by_id[one.id] = one
        self._child.send(protocol.Submit(one.id, job))

    def resume(self, job: BaseJob) -> None:
        """Call it when the job's reader has caught up."""
        if (one := self._by_job.get(job)) and one.paused:
            one.paused, one.at = False, time.monotonic()
            self._child.send(protocol.Pause(one.id, paused=False))

    def end_choice(self, job: Job, choice: int) -> None:
        if one := self._by_job.get(job):
            self._child.send(protocol.Cancel(one.id, choice))

    def withdraw(self, job: BaseJob) -> None:
        """Must follow every `submit`. Stops whatever is left of the job."""
        if one := self._by_job.pop(job, None):
            del self._by_id[one.id]
            self._child.send(protocol.Cancel(one.id))

    def grant_turn(self, seconds: float) -> None:
        self._child.send(protocol.GrantTurn(seconds))

    async def outlook(self, candidates: list[Job]) -> protocol.Outlook:
        outlook: protocol.Outlook = await self.call("outlook", list(map(_without_pixels, candidates)))
        return outlook

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the Worker."""
        self._require_open()
        self._calls[id_ := next(self._ids)] = answer = asyncio.get_running_loop().create_future()
        self._child.send(protocol.Call(id_, method, arguments))
        try:
            value = await answer
        finally:
            del self._calls[id_]
        if isinstance(value, Exception):
            raise value
        return value

    def close(self, cause: RequestError) -> "asyncio.Future[int]":
        """Ends every job with `cause`, and kills the worker."""
        if not self._closed_by:
            self._closed_by = cause
            for task in self._tasks:
                task.cancel()
            for one in self._by_id.values():
                one.inbox.put_nowait((one.job, Failed(_copy(cause))))
            for id_ in self._calls:
                self._settle(id_, _copy(cause))
            self._by_id, self._by_job = {}, {}
            self._turns.yielded(self, has_work=False)
        return self._child.kill()

    async def _read(self) -> None:
        try:
            while True:
                match message := await self._child.receive():
                    case protocol.Step():
                        self._route(message)
                    case protocol.YieldTurn(has_work):
                        self._turns.yielded(self, has_work)
                    case protocol.Answer(id_, value):
                        self._settle(id_, value)
        except EOFError as error:
            self._fail(str(error))

    def _route(self, step: protocol.Step) -> None:
        if preempted := step.preemptions - self.last_step.preemptions:
            self._count_preemptions(max(preempted, 0))
        self.last_step = step
        for id_, update in step.updates:
            if one := self._by_id.get(id_):
                one.inbox.put_nowait((one.job, update))
                one.started = one.started or isinstance(update, Started)
                if one.inbox.qsize() > _BACKLOG and not one.paused:
                    one.paused = True
                    self._child.send(protocol.Pause(id_, paused=True))

    async def _watch(self, stall_timeout: float) -> None:
        """Counts ticks and not the clock, so that a pause of the service itself is not blamed on the worker."""
        patience, step_seconds = frozen_after(stall_timeout), 0
        while step_seconds < stall_timeout:
            asking = asyncio.ensure_future(self.call("heartbeat"))
            try:
                for _ in range(math.ceil(patience / _TICK_SECONDS)):
                    await asyncio.sleep(_TICK_SECONDS)
                    if asking.done():
                        break
                else:
                    return self._fail(f"its process has not answered for {patience:g} s")
                step_seconds, self.costs = asking.result()
            finally:
                asking.cancel()
        return self._fail(f"a step has run for over {stall_timeout:g} s (--stall-timeout)")

    def _fail(self, why: str) -> None:
        self.failure.set_result(why)
        self.close(model_failed(self._name, why))

    def _settle(self, id_: int, value: object) -> None:
        if (answer := self._calls.get(id_)) and not answer.done():
            answer.set_result(value)

    def _require_open(self) -> None:
        if self._closed_by:
            raise _copy(self._closed_by)


def model_failed(name: str, why: str) -> RequestError:
    return RequestError(Reason.MODEL_FAILED, f"The model {name} has failed, and will be loaded again: {why}.")


def urgency_of(job: BaseJob) -> Urgency:
    """A job with a per-token latency target sorts before those with a deadline."""
    return -job.priority, 0 if job.token_seconds else job.due or math.inf


def _copy(error: RequestError) -> RequestError:
    """Raising one error in many requests would chain all their frames to it."""
    return RequestError(error.reason, str(error), error.field)


def _without_pixels(job: Job) -> Job:
    tiles = tuple((at, replace(tile, pixels=tile.pixels[:0])) for at, tile in job.prompt.tiles)
    return replace(job, prompt=replace(job.prompt, tiles=tiles), guidance=None, prediction=[])
