import math
import pickle
import queue
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.fake_jobs import alone, cached_tokens, cells_of, job, tile, tokens_of
from tests.support.fake_runner import VOCABULARY, FakeRunner, logits_after
from tests.support.models import new_engine, only, run_jobs
from vinotap_service.engine import thread as engine_thread
from vinotap_service.engine.cache.group import NO_BLOCK
from vinotap_service.engine.cache.recurrent import RecurrentSpec, StateTable
from vinotap_service.engine.cache.sliding_window import SlidingWindowSpec
from vinotap_service.engine.core import Engine
from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.engine.job import Failed, Finished, Job, Prompt, PromptDone, Token
from vinotap_service.engine.logprobs import score
from vinotap_service.engine.sampling import Sampling
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.engine.thread import EngineThread


def random_runner(rng, block_count, groups, step_tokens, states=None):
    window = SlidingWindowSpec(0, rng.randint(1, 9), max(step_tokens, 7))
    least = min(block_count, window.most_blocks(4))
    others = {
        "window": replace(window, block_count=block_count if states else rng.randint(least, block_count)),
        "states": RecurrentSpec(states or rng.randint(2, 10), rng.randint(1, 4)),
    }
    return FakeRunner(block_count, *(others[name] for name in groups))


def random_job(rng, context):
    # Few distinct openings, so that prefixes are shared often.
    tokens = ([rng.randrange(2)] * rng.randrange(12) + [rng.randrange(3) for _ in range(rng.randint(1, 9))])[
        : context - 1
    ]
    at, length = rng.randrange(4), rng.choice([3, 7])
    tiles = [(at, tile(rng.randrange(3) + length * 10, length, length == 7))] if rng.random() < 0.4 else []
    new = Job(
        Prompt(tokens, tuple(tiles if at + length <= len(tokens) else [])),
        Sampling(seed=rng.randrange(3), repetition_penalty=rng.choice([1, 1.5])),
        max_tokens=rng.choice([context - len(tokens), rng.randint(0, context - len(tokens))]),
        choices=rng.choice([1, 1, 2, 4]),
        end_tokens=frozenset(rng.choice([[], [5]])),
        top_logprobs=0,
        score_prompt=rng.random() < 0.2,
        priority=rng.choice([0, 0, 0, 1]),
        tenant=rng.choice("aabc"),
    )
    # Mostly right, so that drafts are both accepted and rejected.
    prediction = [token if rng.random() < 0.9 else 0 for token in alone(new, 0)]
    return replace(new, prediction=prediction) if rng.random() < 0.5 else new


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("groups", [[], ["states"], ["window"], ["window", "states"]], ids="+".join)
def test_random_traffic_in_a_tiny_cache_leaks_nothing_starves_nobody_and_corrupts_nothing(seed, groups):
    rng = random.Random(seed)
    step_tokens = rng.randint(1, 12)
    runner = random_runner(rng, rng.randint(2, 14 if groups else 10), groups, step_tokens)
    context = runner.block_size * runner.block_count
    engine = new_engine(runner, step_tokens=step_tokens, max_sequences=rng.randint(1, 6), turn_tokens=rng.randint(1, 9))
    updates, cancelled = {}, set()

    def step():
        reported = engine.step()
        assert reported, "a step made no progress"
        for one, update in reported:
            assert not isinstance(update, Failed), update
            assert not {(one, None), (one, getattr(update, "choice", None))} & cancelled
            updates[one].append(update)
        for group, pool in enumerate(engine._pools):
            tables = [sequence.cache.tables[group] for sequence in engine._scheduler.running]
            held = [[one._state, *one._spare] if isinstance(one, StateTable) else one.blocks for one in tables]
            assert pool.used == len(set().union(*held) - {NO_BLOCK})

    for _ in range(60):
        action = rng.random()
        if action < 0.25:
            updates[new := random_job(rng, context)] = []
            engine.submit(new)
        elif action < 0.35 and updates:
            victim = rng.choice(list(updates))
            choice = rng.choice([None, rng.randrange(victim.choices)]) if only(PromptDone, updates[victim]) else None
            engine.cancel(victim, choice)
            cancelled.add((victim, choice))
        elif not engine.idle:
            step()
    while not engine.idle:
        step()

    assert not any(pool.used for pool in engine._pools)
    for one, reported in updates.items():
        for choice in range(one.choices):
            expected, got = alone(one, choice), tokens_of(reported, choice)
            if {(one, None), (one, choice)} & cancelled:
                assert got == expected[: len(got)]
            else:
                assert got == expected
                assert [end.choice for end in only(Finished, reported)].count(choice) == 1
        for done in only(PromptDone, reported) if one.score_prompt else []:
            cells, tokens = cells_of(one.prompt), one.prompt.tokens
            assert done.scores == [score(logits_after(cells[:at]), tokens[at], 0) for at in range(1, len(tokens))]
    for chunks in runner.steps:
        # Only an indivisible tile, of 7 tokens here, may overdraw the budget, and it is never split.
        assert sum(len(chunk.tokens) for chunk in chunks) < step_tokens + 7
        assert all(len(rows) == 7 for chunk in chunks for _, rows in chunk.embeddings if rows[0, 0] >= 70_000)


@pytest.mark.parametrize("seed", range(20))
def test_a_steady_flow_of_newcomers_starves_no_request(seed):
    rng = random.Random(seed)
    engine = new_engine(FakeRunner(block_count=8), step_tokens=8, max_sequences=3, turn_tokens=2)
    engine.submit(long := job([1] * 6, max_tokens=26))
    live = {long}
    for _ in range(2000):
        if len(live) < 6:
            live.add(new := job([rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 20))], rng.randint(1, 8)))
            engine.submit(new)
        live -= {one for one, update in engine.step() if isinstance(update, Finished)}
        if long not in live:
            return
    pytest.fail("the long request never finished")


@pytest.mark.parametrize("scarce", [{"max_sequences": 1}, {}], ids=["places", "blocks"])
def test_an_endless_reply_yields_to_a_newcomer(scarce):
    engine = new_engine(FakeRunner(block_count=25), turn_tokens=8, **scarce)
    engine.submit(endless := job([1, 2], max_tokens=98))
    order = [update for _ in range(60) for update in engine.step()]
    engine.submit(newcomer := job([3] * 50))
    while not engine.idle:
        order += engine.step()
    assert [one for one, update in order if isinstance(update, Finished)] == [newcomer, endless]
    assert tokens_of([update for one, update in order if one is endless]) == alone(endless, 0)


def test_a_reply_without_a_limit_takes_blocks_only_as_it_grows():
    engine = new_engine(FakeRunner(block_count=100))
    engine.submit(job([1, 2], max_tokens=398))
    engine.step()
    assert engine.load().blocks_used == 1


def test_the_newest_of_the_lowest_priority_gives_way():
    engine = new_engine(FakeRunner(block_count=3))
    jobs = [job([index] * 4, max_tokens=4, priority=priority) for index, priority in enumerate([0, 0, 1])]
    for one in jobs:
        engine.submit(one)
    engine.step()
    engine.step()
    assert engine.load().running.keys() == {jobs[2]}
    finished = [one for _ in range(20) for one, update in engine.step() if isinstance(update, Finished)]
    assert finished == [jobs[2], jobs[0], jobs[1]]


def test_running_replies_get_a_token_in_every_step_of_a_long_prompt():
    runner = FakeRunner(block_count=50)
    engine = new_engine(runner, step_tokens=8)
    engine.submit(running := job([1], max_tokens=50))
    engine.step()
    engine.submit(job([2] * 70))
    for _ in range(10):
        assert any(one is running and isinstance(update, Token) for one, update in engine.step())
        assert [len(chunk.tokens) for chunk in runner.steps[-1]] == [1, 7]


def test_beside_a_stream_a_prompts_chunks_shrink_with_their_depth():
    runner = FakeRunner(block_count=1000)
    engine = new_engine(runner, speculation=False)
    engine.submit(job([1], max_tokens=50))
    engine.step()
    engine.submit(job([2] * 3000))
    for _ in range(12):
        engine.step()
    lengths = [len(chunks[1].tokens) for chunks in runner.steps[1:]]
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[-1] < 128 < lengths[0] == 255


def test_a_hit_needs_the_same_tokens_tiles_and_scope():
    engine, tokens = new_engine(FakeRunner(block_count=50)), [1] * 16
    assert cached_tokens(engine, job(tokens, tiles=[(5, tile(1))])) == 0
    assert cached_tokens(engine, job(tokens, tiles=[(5, tile(1))])) == 12  # the last token is always run again
    assert cached_tokens(engine, job(tokens, tiles=[(5, tile(2))])) == 4
    assert cached_tokens(engine, job(tokens, tiles=[(5, tile(1))], cache_scope=b"other")) == 0
    assert cached_tokens(engine, job(tokens, tiles=[(5, tile(1))], score_prompt=True)) == 0


def test_choices_share_their_prompt():
    runner = FakeRunner(block_count=50)
    run_jobs(new_engine(runner), job([1] * 10, max_tokens=2, choices=4))
    assert [[len(chunk.tokens) for chunk in chunks] for chunks in runner.steps] == [[10], [1, 1, 1, 1]]


def test_tiles_are_encoded_once_and_one_to_a_step():
    runner, tiles = FakeRunner(block_count=50), [(4 * index, tile(index)) for index in range(4)]
    engine = new_engine(runner)
    engine.submit(first := job([1] * 17, tiles=tiles))
    engine.step()
    engine.step()
    engine.cancel(first)
    assert len(runner.encoded) == 2
    run_jobs(engine, job([2] * 17, tiles=tiles))
    assert runner.encoded == [one for _, one in tiles]


@pytest.mark.parametrize("cache_bytes", [0, 8, 64])
def test_a_tile_that_spans_steps_is_encoded_once_however_small_the_cache(cache_bytes):
    runner, one = FakeRunner(block_count=50), job([1] * 25, tiles=[(0, tile(1, 12)), (12, tile(2, 12))])
    [updates] = run_jobs(Engine(runner, SchedulerConfig(step_tokens=5), cache_bytes), one)
    assert runner.encoded == [tile for _, tile in one.prompt.tiles]
    assert tokens_of(updates) == alone(one, 0)


def test_a_job_crosses_to_another_process_as_plain_data():
    one = job([1] * 5, tiles=[(0, tile(1))], decoding=LookaheadParams(candidates=3), variant="small")
    assert tokens_of(run_jobs(new_engine(FakeRunner(50)), pickle.loads(pickle.dumps(one)))[0]) == alone(one, 0)


class FaultyRunner(FakeRunner):
    def run(self, chunks):
        logits = super().run(chunks)  # first, so that the step fails with recurrent states already overwritten
        if any(chunk.tokens[:2] == [13, 13] for chunk in chunks):
            raise RuntimeError("step")
        logits[[chunk.tokens[:2] == [14, 14] for chunk in chunks]] = np.nan
        return logits

    def encode(self, tile):
        raise RuntimeError("tile")


@pytest.mark.parametrize("bad", [job([13, 13]), job([14, 14], choices=3), job([1] * 5, tiles=[(0, tile(1))])])
@pytest.mark.parametrize("others", [[], [RecurrentSpec(20, 2)]], ids=["attention", "recurrent"])
def test_a_failure_touches_no_other_request(bad, others):
    engine, good = new_engine(FaultyRunner(20, *others)), [job([1, 2]), job([3, 4])]
    engine.submit(good[0])
    reported = engine.step()
    engine.submit(bad)
    engine.submit(good[1])
    reported += [update for _ in range(10) for update in engine.step()]
    assert [one for one, update in reported if isinstance(update, Failed)] == [bad]
    for one in good:
        assert tokens_of([update for owner, update in reported if owner is one]) == alone(one, 0)
    assert engine.idle
    assert engine.load().blocks_used == 0


def test_a_fault_of_the_loop_itself_is_reported():
    engine, crashes = new_engine(FakeRunner(block_count=2)), queue.Queue()
    thread = EngineThread(engine, deliver=lambda updates, load: 1 / 0, yield_turn=print, crashed=crashes.put)
    thread.grant_turn(math.inf)
    thread.call(lambda: engine.submit(job([1])))
    assert isinstance(crashes.get(timeout=30), ZeroDivisionError)


@pytest.mark.parametrize(
    ("step_seconds", "priority", "sizes"), [(0.007, 0, [1] * 16 + [4, 4, 2]), (0.02, 0, [1] * 26), (0.007, 1, [1] * 26)]
)
def test_quick_steps_share_a_message_once_a_reply_is_under_way(monkeypatch, step_seconds, priority, sizes):
    runner, messages = FakeRunner(block_count=9), queue.Queue()
    engine = new_engine(runner, speculation=False)
    monkeypatch.setattr(engine_thread, "time", SimpleNamespace(monotonic=lambda: 1 + step_seconds * len(runner.steps)))

    def deliver(updates, load):
        messages.put(sum(isinstance(update, Token) for _, update in updates))

    thread = EngineThread(engine, deliver, yield_turn=print, crashed=messages.put)
    thread.grant_turn(math.inf)
    thread.call(lambda: engine.submit(replace(job([1], 26), priority=priority)))
    assert [messages.get(timeout=30) for _ in sizes] == sizes
    thread.stop()


class FlatCosts:
    """A second for each token."""

    def step(self, variant, spans):
        return sum(length for _, length in spans)

    def picture(self, tokens):
        return 10 * tokens

    def observe_step(self, *seen):
        pass

    observe_picture = observe_step


@pytest.mark.parametrize("seed", range(180))
def test_lookahead_variants_deadlines_and_pauses_leak_nothing_and_corrupt_nothing(seed):
    rng, roomy = random.Random(seed), seed % 2
    groups, step_tokens = ["window", "states"] * (seed >= 100), 256 if roomy else rng.randint(1, 12)
    runner = random_runner(rng, 400 if roomy else rng.randint(3, 10), groups, step_tokens, states=400 * roomy)
    engine, jobs = new_engine(runner, FlatCosts(), step_tokens=step_tokens, turn_tokens=3, equal_tokens_from=4), {}
    for _ in range(80):
        if rng.random() < 0.2:
            entropy = rng.choice([None, LookaheadParams(candidates=3, top_n=4, confidence_threshold=0.25)])
            deadline = rng.choice([{}, {"token_seconds": 3}, {"due": time.monotonic() + 9, "expected_tokens": 5}])
            new = replace(random_job(rng, 12), decoding=entropy, variant=rng.choice(["", "small"]), **deadline)
            jobs[new] = []
            engine.submit(new)
        elif jobs and rng.random() < 0.2:
            engine.set_paused(rng.choice(list(jobs)), rng.random() < 0.5)
        for one, update in engine.step():
            jobs[one].append(update)
    for one in jobs:
        engine.set_paused(one, False)
    while not engine.idle:
        reported = engine.step()
        assert reported
        for one, update in reported:
            jobs[one].append(update)
    assert engine.load().blocks_used == 0
    assert not any(pool.used for pool in engine._pools)
    assert all(len({chunk.variant for chunk in chunks}) == 1 for chunks in runner.steps)
    for one, updates in jobs.items():
        assert (len(only(PromptDone, updates)), len(only(Finished, updates))) == (1, one.choices)
        for choice in range(one.choices) if roomy or not one.decoding else ():  # else it may have seen fewer candidates
            assert tokens_of(updates, choice) == alone(one, choice)


def test_looking_ahead_takes_one_step_for_each_token():
    runner = FakeRunner(block_count=50)
    run_jobs(
        new_engine(runner), job([1, 2], max_tokens=10, decoding=LookaheadParams(candidates=3, confidence_threshold=1))
    )
    assert [len(chunks) for chunks in runner.steps] == [1] + [3] * 10


def test_a_preempted_sequence_returns_only_when_its_branches_fit_too():
    engine, params = new_engine(FakeRunner(block_count=5)), LookaheadParams(candidates=3, confidence_threshold=1)
    run_jobs(engine, job([1] * 9, max_tokens=4), job([2] * 8, max_tokens=2, decoding=params))
    assert engine.load().preemptions == 1


def test_variants_share_no_prefix():
    engine = new_engine(FakeRunner(block_count=50))
    assert [cached_tokens(engine, job([1] * 16, variant=name)) for name in ("", "a", "a")] == [0, 0, 12]


def test_the_earliest_deadline_goes_first_and_one_with_none_is_not_last_for_ever():
    engine, now = new_engine(FakeRunner(block_count=50), max_sequences=1), time.monotonic()
    jobs = [job([1], queue_by=now + seconds) for seconds in (math.inf, 9, 1, 3600)]
    for one in jobs:
        engine.submit(one)
    order = [one for _ in range(20) for one, update in engine.step() if isinstance(update, Finished)]
    assert order == [jobs[2], jobs[1], jobs[0], jobs[3]]


@pytest.mark.parametrize(("deadline", "shared"), [({}, 64), ({"token_seconds": 10}, 8)])
def test_a_deadline_limits_what_shares_its_steps_but_starves_nobody(deadline, shared, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: clock)
    clock, runner = 0, FakeRunner(block_count=50)
    engine = new_engine(runner, FlatCosts(), speculation=False)
    engine.submit(job([1], max_tokens=50, **deadline))
    engine.step()
    engine.submit(job([2] * 64))
    engine.step()
    assert sum(len(chunk.tokens) for chunk in runner.steps[-1]) == 1 + shared
    clock = 3
    engine.step()
    assert len(runner.steps[-1]) == 2


def test_a_deadline_takes_its_blocks_from_a_reply_that_has_none():
    engine, due = new_engine(FakeRunner(block_count=6)), time.monotonic() + 5
    engine.submit(job([1] * 12, max_tokens=12))
    engine.step()
    engine.submit(urgent := job([2] * 16, due=due, queue_by=due))
    assert [one for one, update in engine.step() if isinstance(update, Token)] == [urgent]
