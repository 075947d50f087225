"""Fits a request to its deadline, latency target or power mode, by giving up what would save time."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from vinotap_service.budgets.controller import Controller
from vinotap_service.budgets.forecast import Forecast, Work, forecast
from vinotap_service.budgets.sensors import Reading, Sensors
from vinotap_service.chat.messages import Picture
from vinotap_service.chat.reply.events import Lever
from vinotap_service.engine.job import Job
from vinotap_service.engine.scheduler import QUEUE_PATIENCE_SECONDS
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.models.variants import FULL_RANK, variant_of
from vinotap_service.serving.bridge import EngineBridge
from vinotap_service.serving.exchange import Strand
from vinotap_service.serving.request import Request, Wishes

if TYPE_CHECKING:
    from vinotap_service.serving.model import ServedModel

_WORTHWHILE = 0.98  # a smaller gain is within the model's error
_UNBOUNDED_THOUGHT = 1024  # tokens that a thought with no budget is taken to have
_TICK_SECONDS = 1
_LEAST_WAIT_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Plan:
    request: Request
    strands: list[Strand]
    given_up: tuple[Lever, ...] = ()

    @property
    def job(self) -> Job:
        return self.strands[0].job

    @property
    def rank(self) -> int:
        return int(self.job.variant.removeprefix("rank") or FULL_RANK)


class Governor:
    def __init__(self, model: "ServedModel", engine: EngineBridge) -> None:
        self.reading = Reading()
        self._model = model
        self._engine = engine
        self._balanced_ranks = [rank for rank in model.ranks if rank >= model.options.min_rank]
        self.controller = Controller(self._balanced_ranks)
        self._lengths = deque([128], maxlen=100)  # of recent answers that ended by themselves, without their thoughts

    def note_length(self, tokens: int) -> None:
        self._lengths.append(tokens)

    async def watch(self) -> None:
        sensors, costs, demand = Sensors(), self._model.costs, 0.0
        # One thread, since psutil measures CPU time from each thread's own last call.
        read = partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "sensors"), sensors.read)
        await read()
        while True:
            worked = costs.work_seconds
            await asyncio.sleep(_TICK_SECONDS)
            self.reading = await read()
            demand += 0.1 * ((costs.work_seconds - worked) / _TICK_SECONDS - demand)
            self.controller.update(self._engine.queue_delay, self.reading.pressure, demand, _TICK_SECONDS)

    async def fit(self, request: Request) -> Plan:
        """Submit the plan before the next await, so that the next request's forecast counts it."""
        wishes = request.wishes
        top, *lower = self._ranks_for(wishes)
        plan = await self._plan(request, top)
        for lever in ("lookahead", "thinking", "picture_tiles") if wishes.power_mode != "max-perf" else ():
            if not self._suffices(plan) and (cheaper := self._without(lever, plan)):
                plan = self._better(plan, await self._plan(cheaper, top), lever)
        for rank in lower:
            if rank >= self.controller.recommended_rank or not self._suffices(plan):
                plan = self._better(plan, _at_rank(plan, rank), "rank")
        if plan.job.due and (wait := self._forecast(plan).first_token) > plan.job.due - time.monotonic():
            idle = min(self._forecast(_at_rank(plan, rank), idle=True).first_token for rank in (top, *lower))
            raise _refusal(wishes, idle, wait, alone=not self._engine.submitted)
        return plan

    def _ranks_for(self, wishes: Wishes) -> list[int]:
        """Those that it may get, highest first."""
        loaded = self._model.ranks
        if not (allowed := [rank for rank in loaded if rank <= (wishes.max_rank or FULL_RANK)]):
            raise invalid("max_rank", f"is below every loaded rank: {', '.join(map(str, loaded))}")
        if wanted := wishes.active_rank_override:
            return [min(allowed, key=lambda rank: abs(rank - wanted))]
        usable = {"eco-battery": allowed, "balanced": self._balanced_ranks, "max-perf": []}[wishes.power_mode]
        return [allowed[0], *(rank for rank in allowed[1:] if rank in usable)]

    async def _plan(self, request: Request, rank: int) -> Plan:
        wishes, strands = request.wishes, []
        for strand in await self._model.plan(request):
            typical = self._long_answer() + self._thought_tokens(request)
            job = replace(
                strand.job,
                variant=variant_of(rank),
                due=wishes.due,
                queue_by=min(wishes.queue_by, wishes.due or wishes.queue_by),
                expected_tokens=strand.job.max_tokens if request.ignore_eos else min(strand.job.max_tokens, typical),
                token_seconds=wishes.sla_latency_ms and wishes.sla_latency_ms / 1000,
            )
            strands.append(replace(strand, job=job))
        return Plan(request, strands)

    def _long_answer(self) -> int:
        return sorted(self._lengths)[len(self._lengths) * 9 // 10]

    def _thought_tokens(self, request: Request) -> int:
        budget = self._model.shaper.thought_budget(request)
        return _UNBOUNDED_THOUGHT if budget is None else budget

    def _without(self, lever: Lever, plan: Plan) -> Request | None:
        """None if the request has nothing of the kind to give up."""
        request = plan.request
        if lever == "lookahead":
            return replace(request, entropy=None) if request.entropy else None
        if lever == "thinking":
            if not (thought := min(self._thought_tokens(request), plan.job.max_tokens)):
                return None
            if not plan.job.due or request.wishes.power_mode == "eco-battery":
                return replace(request, thought_limit=0)
            expected = self._forecast(plan)
            affordable = int((plan.job.due - time.monotonic() - expected.first_token) / (expected.per_token or 1))
            return replace(request, thought_limit=min(max(affordable - self._long_answer(), 0), thought))
        messages = [replace(one, content=tuple(map(_in_low_detail, one.content))) for one in request.messages]
        return replace(request, messages=messages) if self._model.paged and messages != request.messages else None

    def _suffices(self, plan: Plan) -> bool:
        return plan.request.wishes.power_mode != "eco-battery" and not any(self._shortfalls(plan))

    def _shortfalls(self, plan: Plan) -> tuple[bool, bool]:
        """Whether it would miss its deadline, and its latency target."""
        due, target = plan.job.due, plan.job.token_seconds
        late = due is not None and time.monotonic() + self._forecast(plan).total > due
        # Alone, since the engine limits what shares its steps.
        return late, target is not None and self._forecast(plan, idle=True).per_token > target

    def _better(self, plan: Plan, other: Plan, lever: Lever) -> Plan:
        """`other`, if it gains where `plan` falls short, and slows nothing down."""
        late, slow = self._shortfalls(plan)

        def costs(one: Plan) -> tuple[float, float]:
            expected = self._forecast(one)
            if plan.request.wishes.power_mode == "eco-battery":
                return expected.machine, expected.machine
            return self._forecast(one, idle=True).per_token if slow and not late else expected.total, expected.machine

        (own, machine), (own_after, machine_after) = costs(plan), costs(other)
        if own_after < _WORTHWHILE * own and machine_after <= machine:
            return replace(other, given_up=tuple(dict.fromkeys((*plan.given_up, lever))))
        return plan

    def _forecast(self, plan: Plan, idle: bool = False) -> Forecast:
        own = [Work(strand.job, *self._model.engine.cached(strand.job, None)) for strand in plan.strands]
        others = [] if idle else list(self._admitted_work(plan.job))
        return forecast(own, others, self._model.costs, self._model.options.budget.step_tokens)

    def _admitted_work(self, newcomer: Job) -> Iterator[Work]:
        place, running = min(newcomer.queue_by, time.monotonic() + QUEUE_PATIENCE_SECONDS), self._engine.load.running
        for job, submitted_at in self._engine.submitted.items():
            ahead = job.priority > 0 or min(job.queue_by, submitted_at + QUEUE_PATIENCE_SECONDS) <= place
            yield Work(job, *self._model.engine.cached(job, running.get(job)), ahead)


@asynccontextmanager
async def within_deadline(wishes: Wishes) -> AsyncIterator[None]:
    """Bounds a wait that comes before the engine, such as for a picture's URL."""
    # The floor lets a hopeless deadline reach the forecast, whose refusal says what it would take.
    left = None if wishes.due is None else max(wishes.due - time.monotonic(), _LEAST_WAIT_SECONDS)
    try:
        async with asyncio.timeout(left):
            yield
    except TimeoutError:
        message = "The deadline passed while the request waited for its pictures or for the turn before it."
        raise RequestError(Reason.OVERLOADED, message, "deadline_ms") from None


def _at_rank(plan: Plan, rank: int) -> Plan:
    return replace(
        plan, strands=[replace(strand, job=replace(strand.job, variant=variant_of(rank))) for strand in plan.strands]
    )


def _in_low_detail(part: str | Picture) -> str | Picture:
    return replace(part, detail="low") if isinstance(part, Picture) and part.detail == "auto" else part


def _refusal(wishes: Wishes, idle: float, busy: float, alone: bool) -> RequestError:
    overhead_ms = 1000 * (time.monotonic() - wishes.arrived) + wishes.margin_ms
    # Beside other requests, the time spent so far may have been spent waiting for them.
    if (least := (overhead_ms if alone else wishes.margin_ms) + 1000 * idle) > (wishes.deadline_ms or 0):
        message = f"The deadline cannot be met: even on an idle service, a first token needs about {least:.0f} ms."
        return RequestError(Reason.DEADLINE_UNREACHABLE, message, "deadline_ms")
    message = f"The service is too busy for the deadline: a first token needs about {overhead_ms + 1000 * busy:.0f} ms."
    return RequestError(Reason.OVERLOADED, message, "deadline_ms")
