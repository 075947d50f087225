"""What the fit stage gives up, at fixed costs."""

import time
from dataclasses import replace

import pytest

from tests.support import models
from vinotap_service.budgets.costs import CostModel
from vinotap_service.chat.messages import Message
from vinotap_service.config.schema import EntropyOptions, RankOptions, SamplingOptions
from vinotap_service.engine.job import Job, Prompt
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import Reason, RequestError
from vinotap_service.tasks.generate.request import Budget, Request, Templating
from vinotap_service.worker.client import Submission
from vinotap_service.worker.protocol import Outlook


class Slow(CostModel):
    """Fixed costs, so that the choices do not hang on this machine's speed."""

    def step(self, variant, spans):
        rank = int(variant.removeprefix("rank") or 16)
        rows = sum(length for _, length in spans)
        return rank / 16 * (1 + 0.1 * rows) if rows else 0


class BusyEngine:
    """What the fit stage reads of a worker that has these jobs, and shares its cores with `rivals` others."""

    def __init__(self, jobs, rivals):
        self.active = [Submission(index, job, None, time.monotonic()) for index, job in enumerate(jobs)]
        self.has_jobs = bool(jobs)
        self.slowdown = lambda job: 1 + rivals

    async def outlook(self, candidates):
        return Outlook(Slow(), [(0, 0)] * len(candidates), {})


@pytest.fixture(scope="module")
def decide(tiny_export):
    stages = models.Stages(models.load(tiny_export), ranks=RankOptions(ranks=(12, 8), min_rank=12))

    def decide(budget, running=(), recommended=16, most=100, rivals=0, **fields):
        stages.model.engine = BusyEngine(running, rivals)
        stages.model.controller._level = [16, 12].index(recommended)
        request = Request([Message("user", ("Hi",))], sampling=SamplingOptions(max_tokens=most), **fields)
        plan = stages.fit(replace(request, budget=Budget(**budget))).plan
        return plan.given_up, plan.rank

    return decide


@pytest.mark.parametrize(
    ("budget", "given_up", "rank"),
    [
        ({}, (), 16),
        ({"deadline_ms": 2_000_000}, (), 16),
        ({"deadline_ms": 1_200_000}, ("lookahead",), 16),
        ({"deadline_ms": 500_000}, ("lookahead", "thinking"), 16),
        ({"deadline_ms": 20_000}, ("lookahead", "thinking", "rank"), 12),
        ({"deadline_ms": 20_000, "active_rank_override": 16}, ("lookahead", "thinking"), 16),
        ({"deadline_ms": 20_000, "power_mode": "max-perf"}, (), 16),
        ({"sla_latency_ms": 1000}, ("lookahead", "rank"), 12),
        ({"power_mode": "eco-battery"}, ("lookahead", "thinking", "rank"), 8),
    ],
)
def test_what_is_given_up_and_in_which_order(decide, budget, given_up, rank):
    assert decide(budget, most=1000, entropy=EntropyOptions(), templating=Templating(enable_thinking=True)) == (
        given_up,
        rank,
    )


def test_no_rank_is_lowered_where_it_would_split_a_batch(decide):
    running = [Job(Prompt([1]), Sampling(), 500, expected_tokens=500)]
    assert [decide({}, others, recommended=12)[1] for others in ([], running)] == [12, 16]
    assert decide({"power_mode": "eco-battery"}, running) == ((), 16)


def test_a_deadline_that_only_a_busy_service_misses_is_worth_a_retry(decide):
    ahead = Job(Prompt([1] * 2000), Sampling(), 5, queue_by=0)
    with pytest.raises(RequestError, match="too busy") as caught:
        decide({"deadline_ms": 20_000}, [ahead])
    assert caught.value.reason is Reason.OVERLOADED


def test_a_forecast_counts_the_work_of_other_models(decide):
    assert [decide({"deadline_ms": 150_000}, rivals=rivals) for rivals in (0, 1)] == [((), 16), (("rank",), 12)]
    with pytest.raises(RequestError, match="too busy"):
        decide({"deadline_ms": 20_000}, rivals=20)
