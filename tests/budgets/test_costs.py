import random

import pytest

from tests.support.fake_runner import FakeRunner
from vinotap_service.budgets.costs import CostModel
from vinotap_service.budgets.forecast import Work, forecast
from vinotap_service.engine.job import Job, Prompt
from vinotap_service.engine.sampling import Sampling
from vinotap_service.models.variants import variant_of


def true_seconds(rank, spans):
    return (0.5 + rank / 32) * (0.01 + 0.0004 * sum(length for _, length in spans))


@pytest.fixture
def costs():
    costs, rng = CostModel(), random.Random(0)
    costs.probe(FakeRunner(1, block_size=32), ["", "rank8"])
    for _ in range(20_000):
        rank, spans = rng.choice([16, 8]), rng.choice([[(50, 1)] * rng.randint(1, 8), [(0, rng.randint(2, 128))]])
        costs.observe_step(variant_of(rank), spans, true_seconds(rank, spans) * rng.uniform(0.9, 1.1))
    return costs


def test_it_learns_each_rank_and_an_idle_one_slows_with_the_machine(costs):
    for rank in (16, 8):
        for spans in ([(50, 1)], [(50, 1)] * 6, [(0, 100)]):
            assert costs.step(variant_of(rank), spans) == pytest.approx(true_seconds(rank, spans), rel=0.25)
    for _ in range(60):
        costs.observe_step("", [(50, 1)], 3 * true_seconds(16, [(50, 1)]))
    assert costs.step("rank8", [(50, 1)]) > 2 * true_seconds(8, [(50, 1)])


def test_a_lower_rank_pays_for_a_split_batch_and_a_lost_prefix(costs):
    def total(rank, cached=0, others=0):
        job = Job(Prompt([1] * 400), Sampling(), 10, variant=variant_of(rank), expected_tokens=10)
        running = Job(Prompt([1]), Sampling(), 99, expected_tokens=99)
        return forecast([Work(job, cached, 0)], [Work(running, 5, 0)] * others, costs, 128).total

    assert total(8) < total(16)
    assert total(8, others=3) > total(16, others=3)
    assert total(8) > total(16, cached=384)
