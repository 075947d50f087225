"""The third stage: fits a request to its deadline, latency target or power mode, by giving up what would save time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from vinotap_service.budgets.forecast import Forecast, Work, forecast
from vinotap_service.chat.reply.events import Lever
from vinotap_service.engine.job import Job
from vinotap_service.engine.scheduler import QUEUE_PATIENCE_SECONDS
from vinotap_service.errors import Reason, RequestError
from vinotap_service.tasks.generate.jobs import Plan, long_answer, make_jobs
from vinotap_service.tasks.generate.prepare import Prepared
from vinotap_service.tasks.generate.request import Budget
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.model import ServedModel
from vinotap_service.worker.protocol import Outlook

_WORTHWHILE = 0.98  # a smaller gain is within the forecast's error


@dataclass(frozen=True, slots=True)
class Fitted:
    plan: Plan
    jobs: list[Job]


async def fit(resolved: Resolved, prepared: Prepared, model: ServedModel) -> Fitted:
    """Submit the jobs before the next await, so that the next request's forecast counts them."""
    budget, (top, *lower) = resolved.request.budget, resolved.ranks
    plan = Plan(top, resolved.lookahead is not None, resolved.thought_budget)
    jobs_of = cache(partial(make_jobs, resolved=resolved, prepared=prepared, model=model))
    recommended = [rank for rank in lower if rank >= model.controller.recommended_rank]
    if not (budget.due or budget.is_tight or recommended):
        return Fitted(plan, jobs_of(plan))
    # Only the rank and the images' detail change what the prefix cache holds of a prompt.
    forms = list(product(resolved.ranks, range(len(prepared.cheaper) + 1)))
    candidates = [job for rank, drops in forms for job in jobs_of(replace(plan, rank=rank, detail_drops=drops))]
    forecaster = _Forecaster(budget, model, jobs_of, forms, await model.engine.outlook(candidates))
    if budget.is_tight:
        plan = forecaster.give_up(plan, "lookahead", replace(plan, lookahead=False))
        plan = forecaster.give_up(plan, "thinking", replace(plan, thought_budget=forecaster.affordable_thought(plan)))
        for drops in range(1, len(prepared.cheaper) + 1):
            plan = forecaster.give_up(plan, "picture_tiles", replace(plan, detail_drops=drops))
    for rank in lower:
        plan = forecaster.give_up(plan, "rank", replace(plan, rank=rank), if_it_gains=rank in recommended)
    forecaster.require_first_token_in_time(plan, resolved.ranks)
    return Fitted(plan, jobs_of(plan))


class _Forecaster:
    def __init__(
        self,
        budget: Budget,
        model: ServedModel,
        jobs_of: Callable[[Plan], list[Job]],
        forms: list[tuple[int, int]],
        outlook: Outlook,
    ) -> None:
        self._budget, self._model, self._jobs_of, self._outlook = budget, model, jobs_of, outlook
        size = len(outlook.candidates) // len(forms)
        self._progress = {form: outlook.candidates[at * size :][:size] for at, form in enumerate(forms)}
        self._saves_power = budget.power_mode == "eco-battery"

    def give_up(self, plan: Plan, lever: Lever, cheaper: Plan, if_it_gains: bool = False) -> Plan:
        """Returns `cheaper` if `plan` misses the budget, and `cheaper` is faster without adding to the total work."""
        due, target = self._budget.due, self._jobs_of(plan)[0].token_seconds
        late = due is not None and time.monotonic() + self._forecast(plan).total > due
        slow = target is not None and self._own_pace(plan) > target
        if cheaper == plan or not (late or slow or self._saves_power or if_it_gains):
            return plan

        def costs(one: Plan) -> tuple[float, float]:
            expected = self._forecast(one)
            own = self._own_pace(one) if slow and not late else expected.total
            return expected.machine if self._saves_power else own, expected.machine

        (own, machine), (own_after, machine_after) = costs(plan), costs(cheaper)
        if own_after < _WORTHWHILE * own and machine_after <= machine:
            return replace(cheaper, given_up=tuple(dict.fromkeys((*plan.given_up, lever))))
        return plan

    def affordable_thought(self, plan: Plan) -> int:
        """The tokens of thought that leave time for a long answer."""
        if not self._budget.due or self._saves_power:
            return 0
        expected, most = self._forecast(plan), min(plan.thought_tokens, self._jobs_of(plan)[0].max_tokens)
        affordable = int((self._budget.due - time.monotonic() - expected.first_token) / (expected.per_token or 1))
        return min(max(affordable - long_answer(self._model), 0), most)

    def require_first_token_in_time(self, plan: Plan, ranks: list[int]) -> None:
        budget, engine, busy = self._budget, self._model.engine, self._forecast(plan).first_token
        if not budget.due or busy <= budget.due - time.monotonic():
            return
        idle = min(self._forecast(replace(plan, rank=rank), idle=True).first_token for rank in ranks)
        overhead_ms = 1000 * (time.monotonic() - budget.arrived) + budget.margin_ms
        # Beside other requests, the time spent so far may have been spent waiting for them.
        alone = not engine.has_jobs and engine.slowdown(self._jobs_of(plan)[0]) == 1
        if (least := (overhead_ms if alone else budget.margin_ms) + 1000 * idle) > (budget.deadline_ms or 0):
            message = f"The deadline cannot be met: even on an idle service, a first token needs about {least:.0f} ms."
            raise RequestError(Reason.DEADLINE_UNREACHABLE, message, "deadline_ms")
        needed = overhead_ms + 1000 * busy
        message = f"The service is too busy for the deadline: a first token needs about {needed:.0f} ms."
        raise RequestError(Reason.OVERLOADED, message, "deadline_ms")

    def _own_pace(self, plan: Plan) -> float:
        """The time of a token without this model's other requests, which the scheduler keeps out of its way."""
        return self._forecast(plan, idle=True).per_token * self._model.engine.slowdown(self._jobs_of(plan)[0])

    def _forecast(self, plan: Plan, idle: bool = False) -> Forecast:
        jobs, engine = self._jobs_of(plan), self._model.engine
        own = [Work(job, *done) for job, done in zip(jobs, self._progress[plan.rank, plan.detail_drops], strict=True)]
        place, others = min(jobs[0].queue_by, time.monotonic() + QUEUE_PATIENCE_SECONDS), []
        for one in [] if idle else engine.active:
            ahead = one.job.priority > 0 or min(one.job.queue_by, one.at + QUEUE_PATIENCE_SECONDS) <= place
            # One that came while the worker answered has all of its work before it.
            untouched = 0, sum(tile.length for _, tile in one.job.prompt.tiles)
            others.append(Work(one.job, *self._outlook.admitted.get(one.id, untouched), ahead))
        alone = forecast(own, others, self._outlook.costs, self._model.settings.serving.step_tokens)
        times = 1 if idle else engine.slowdown(jobs[0])
        return Forecast(times * alone.first_token, times * alone.per_token, times * alone.total, alone.machine)
