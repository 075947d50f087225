"""Predicts when a job would begin and end, beside the work that is already admitted."""

import time
from collections import defaultdict
from dataclasses import dataclass

from vinotap_service.budgets.costs import CostModel
from vinotap_service.engine.job import Job
from vinotap_service.engine.pacing import PROMPT_PATIENCE, Span, can_wait


@dataclass(frozen=True, slots=True)
class Work:
    """What is left of a job."""

    job: Job
    computed: int
    picture_tokens: int  # not yet encoded
    ahead: bool = False  # queued before the job that is being forecast

    @property
    def tokens_left(self) -> int:
        return max(self.job.expected_tokens - max(self.computed - len(self.job.prompt.tokens), 0), 1)

    @property
    def spans(self) -> list[Span]:
        rows = self.job.choices * (self.job.decoding.rows_per_token if self.job.decoding else 1)
        return [(max(self.computed, len(self.job.prompt.tokens)), 1)] * rows


@dataclass(frozen=True, slots=True)
class Forecast:
    """In seconds."""

    first_token: float
    per_token: float
    total: float
    machine: float  # the compute time that it adds, including its slowing of other jobs


def forecast(own: list[Work], others: list[Work], costs: CostModel, step_tokens: int) -> Forecast:
    """Other tenants, however much they have queued, leave it an equal share of the time."""
    whole, tenant = _in_one_queue(own, others, costs, step_tokens), own[0].job.tenant
    if (tenants := len({tenant, *(work.job.tenant for work in others)})) == 1:
        return whole
    apart = _in_one_queue(own, [work for work in others if work.job.tenant == tenant], costs, step_tokens)
    times = ((getattr(whole, name), getattr(apart, name)) for name in ("first_token", "per_token", "total"))
    first_token, per_token, total = (min(together, tenants * alone) for together, alone in times)
    return Forecast(first_token, per_token, total, whole.machine)


def _in_one_queue(own: list[Work], others: list[Work], costs: CostModel, step_tokens: int) -> Forecast:
    def prefill(work: Work) -> float:
        length = max(len(work.job.prompt.tokens) - work.computed, 0)
        return costs.prompt(work.job.variant, work.computed, length, step_tokens) + costs.picture(work.picture_tokens)

    ahead = [work for work in others if work.ahead]
    # A prefill waits for replies with far earlier deadlines, at most until those, or PROMPT_PATIENCE for each step.
    steps = sum(len(work.job.prompt.tiles) + 1 + len(work.job.prompt.tokens) // step_tokens for work in own)
    turn, now = _round(ahead, costs), time.monotonic()
    dues = [(work, due) for work in ahead if (due := work.job.due) and can_wait(own[0].job.due, due, now)]
    waits = [min(work.tokens_left * turn, due - now) for work, due in dues]
    held_back = min(max([0, *waits]), steps * PROMPT_PATIENCE)
    own_prefill = sum(map(prefill, own))
    first_token = sum(map(prefill, ahead)) + held_back + own_prefill
    tokens, per_token = max(work.tokens_left for work in own), _round(own + others, costs)
    shared = min(tokens, max((work.tokens_left for work in others), default=0))
    decode = shared * (per_token - _round(others, costs)) + (tokens - shared) * _round(own, costs)
    return Forecast(first_token, per_token, first_token + (tokens - 1) * per_token, own_prefill + decode)


def _round(works: list[Work], costs: CostModel) -> float:
    """The seconds for each job to decode one token. Variants cannot share a step, so each pays for one of its own."""
    spans: dict[str, list[Span]] = defaultdict(list)
    for work in works:
        spans[work.job.variant] += work.spans
    return sum(costs.step(variant, own) for variant, own in spans.items())
