"""How texts are batched across requests. The runner is a fake, whose row for a text is its first token."""

import random

import numpy as np
import pytest

from vinotap_service.engine.encoding import EncodeJob, EncodingEngine, Text
from vinotap_service.engine.job import BULK, Failed, Finished, Output, Started

BAD, NOT_FINITE = -1, -2


class Runner:
    most_texts = 1024

    def __init__(self, pads=False, chunk_tokens=None):
        self.pads, self.chunk_tokens, self.batches = pads, chunk_tokens, []

    def run(self, texts):
        self.batches.append([len(text) for text in texts])
        for _ in range((len(texts[0]) - 1) // (self.chunk_tokens or len(texts[0]))):
            yield
        if BAD in (firsts := [text.tokens[0] for text in texts]):
            raise ValueError("a bad text")
        return np.array([[np.nan if one == NOT_FINITE else one] for one in firsts], np.float32)


def job_of(*lengths, first=0, priority=0, tenant=""):
    texts = [Text(np.full(length, first + index, np.int32)) for index, length in enumerate(lengths)]
    return EncodeJob(texts, priority=priority, tenant=tenant)


def started(runner, *jobs, step_tokens=64):
    engine = EncodingEngine(runner, step_tokens)
    for job in jobs:
        engine.submit(job)
    return engine


def run(engine):
    updates = []
    while not engine.idle:
        updates += engine.step()
    return updates


def ended(updates, kind=Finished):
    return [job for job, update in updates if isinstance(update, kind)]


def rows_of(job, updates):
    outputs = [update.value for owner, update in updates if owner is job and isinstance(update, Output)]
    return sorted((index, row) for indexes, rows in outputs for index, [row] in zip(indexes, rows, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_each_text_gets_its_own_row_once_whatever_comes_and_goes(seed):
    rng = random.Random(seed)
    runner = Runner(pads=seed % 2, chunk_tokens=64 if seed % 3 == 0 else None)
    engine, jobs, cancelled, updates = started(runner), [], [], []
    for number in range(12):
        lengths = [rng.choice([1, 5, 6, 30, 64, 200]) for _ in range(rng.randint(1, 20))]
        jobs.append(job_of(*lengths, first=100 * number, priority=rng.choice([0, BULK])))
        engine.submit(jobs[-1])
        updates += engine.step()
        if rng.random() < 0.2:
            cancelled.append(rng.choice(jobs))
            engine.cancel(cancelled[-1])
    updates += run(engine)
    for job in (one for one in jobs if one not in cancelled):
        assert rows_of(job, updates) == [(index, text.tokens[0]) for index, text in enumerate(job.texts)]
        kinds = [type(update) for owner, update in updates if owner is job]
        assert (kinds[0], kinds[-1], kinds.count(Started), kinds.count(Finished)) == (Started, Finished, 1, 1)
    assert not runner.chunk_tokens or all(len(batch) == 1 or sum(batch) <= 64 for batch in runner.batches)
    assert not engine.load().running


def test_callers_share_a_batch():
    run(started(runner := Runner(), job_of(5), job_of(9, 3), job_of(20)))
    assert [sorted(batch) for batch in runner.batches] == [[3, 5, 9, 20]]


def test_where_texts_are_padded_a_batch_has_texts_of_like_length():
    run(started(runner := Runner(pads=True), job_of(4, 20, 5, 19), job_of(20, 5), step_tokens=256))
    assert sorted(map(sorted, runner.batches)) == [[4, 5, 5], [19, 20, 20]]


def test_a_query_waits_for_one_step_of_a_bulk_job_and_takes_none_of_it_along():
    engine = started(runner := Runner(), bulk := job_of(*[30] * 1000, priority=BULK))
    engine.step()
    engine.submit(query := job_of(7))
    assert (ended(engine.step()), runner.batches[-1]) == ([query], [7])
    assert ended(run(engine)) == [bulk]


def test_a_query_runs_between_the_chunks_of_a_long_text():
    engine = started(Runner(chunk_tokens=64), long := job_of(1000), other := job_of(500))
    engine.step()
    engine.submit(query := job_of(7))
    first, *rest = ended(run(engine))
    assert (first, set(rest)) == (query, {long, other})


@pytest.mark.parametrize("fault", [BAD, NOT_FINITE])
def test_only_the_request_at_fault_fails(fault):
    updates = run(started(Runner(), first := job_of(3), bad := job_of(3, first=fault), last := job_of(3, first=9)))
    assert ({*ended(updates)}, ended(updates, Failed), rows_of(last, updates)) == ({first, last}, [bad], [(0, 9)])


def test_a_paused_job_gets_no_steps():
    engine = started(Runner(), paused := job_of(3), other := job_of(3))
    engine.set_paused(paused, True)
    assert ended(run(engine)) == [other]
    engine.set_paused(paused, False)
    assert ended(run(engine)) == [paused]


def test_a_tenant_waits_for_one_of_anothers_requests_and_not_for_all():
    engine = started(Runner(chunk_tokens=64), *(job_of(*[64] * 4, tenant="hog") for _ in range(20)))
    engine.step()
    engine.submit(short := job_of(64, 64, tenant="other"))
    assert ended([update for _ in range(3) for update in engine.step()]) == [short]
