"""Speculation with a draft model, on fake runners whose logits show any corruption of either cache."""

import random
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest

from tests.support.fake_jobs import alone, job, tokens_of
from tests.support.fake_runner import VOCABULARY, FakeRunner
from tests.support.models import new_engine, run_jobs
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.cache.sliding_window import SlidingWindowSpec
from vinotap_service.engine.decoding import draft_model
from vinotap_service.engine.decoding.acceptance import Guess
from vinotap_service.engine.decoding.draft_lengths import DraftLengths, follow
from vinotap_service.engine.decoding.prompt_lookup import Lookup
from vinotap_service.engine.runner import Draft
from vinotap_service.engine.sampling import Sampling

SAMPLINGS = [
    Sampling(0),
    Sampling(seed=1),
    Sampling(0.8, top_p=0.9, seed=2),
    Sampling(top_k=14, repetition_penalty=1.3, seed=3),
]


class Guesser(FakeRunner):
    """The large model's logits plus noise, for the first `width` tokens."""

    def __init__(self, *groups, noise=0.0, width=VOCABULARY):
        super().__init__(*groups)
        self._noise, self._width, self._rng = noise, width, np.random.default_rng(0)

    def run(self, chunks):
        logits = super().run(chunks)[:, : self._width]
        return logits + self._noise * self._rng.normal(size=logits.shape).astype(np.float32)


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """In place of the clock: a plain step takes 1, and these are the costs of a guess and of checking it."""
    costs, observe = {"guess": 0.05, "row": 0.03}, DraftLengths.observe
    monkeypatch.setattr(draft_model, "follow", lambda known, seconds: costs["guess"])
    monkeypatch.setattr(
        DraftLengths, "observe", lambda self, batch, rows, seconds: observe(self, batch, rows, 1 + rows * costs["row"])
    )
    return costs


def engine_with(runner, guesser, context=10**6, **budget):
    return new_engine(runner, draft=Draft(guesser, context, VOCABULARY, VOCABULARY), **budget)


def random_groups(rng):
    window = SlidingWindowSpec(100, rng.randint(1, 9), 256)
    return [
        rng.randint(12, 40),
        *[window] * rng.randrange(2),
        *[RecurrentSpec(rng.randint(2, 20), 2)] * rng.randrange(2),
    ]


@pytest.mark.parametrize("seed", range(200))
def test_replies_are_unchanged_and_neither_cache_leaks(seed, caplog):
    rng = random.Random(seed)
    [blocks, *others] = random_groups(rng)
    guesser = Guesser(blocks // rng.choice([1, 4]), *others, noise=rng.choice([0, 0.3]), width=rng.choice([12, 16]))
    guesser.short_context = rng.choice([20, guesser.short_context])
    engine = engine_with(
        FakeRunner(*random_groups(rng)), guesser, rng.choice([25, 100]), step_tokens=rng.randint(4, 30)
    )
    for _ in range(2):
        prompts = [[1] * rng.randint(1, 12) + [rng.randrange(3)] for _ in range(rng.randint(1, 3))]
        jobs = [job(one, rng.randint(1, 35), choices=rng.randint(1, 2), end_tokens=frozenset([5])) for one in prompts]
        jobs = [replace(one, sampling=rng.choice(SAMPLINGS)) for one in jobs]
        for one, updates in zip(jobs, run_jobs(engine, *jobs), strict=True):
            assert [tokens_of(updates, n) for n in range(one.choices)] == [alone(one, n) for n in range(one.choices)]
    model = engine._strategies[1]._model
    assert model, caplog.text
    model.follow([])
    assert not any(pool.used for pool in (*engine._pools, *model._pools))


@pytest.mark.parametrize("sampling", SAMPLINGS[:3], ids=["greedy", "sampled", "filtered"])
@pytest.mark.parametrize("groups", [[], [RecurrentSpec(90, 4)]], ids=["attention", "recurrent"])
def test_a_draft_that_agrees_is_always_accepted_even_when_sampling(sampling, groups):
    runner, one = FakeRunner(100, *groups), replace(job([1, 2], 300), sampling=sampling)
    run_jobs(engine_with(runner, Guesser(100, *groups)), one)
    assert len(runner.steps) < 60
    assert sum(len(chunk.tokens) for step in runner.steps[10:] for chunk in step) < 300  # none is computed twice


def guesses_per_step(noise):
    runner, guesser = FakeRunner(200), Guesser(200, noise=noise)
    run_jobs(engine_with(runner, guesser), replace(job([1, 2], 600), sampling=Sampling(0)))
    return len(guesser.steps) / len(runner.steps)


def test_the_number_of_guesses_follows_their_acceptance_and_their_cost(costs):
    good, fair = guesses_per_step(0.1), guesses_per_step(0.6)
    costs["guess"] = 0.3
    assert good > fair > guesses_per_step(0.6)
    assert 0 < guesses_per_step(100) < 0.15  # it still tries now and then


@pytest.mark.parametrize("guess", [0.07, 0.14])
def test_a_draft_that_always_misses_costs_little(costs, monkeypatch, guess):
    monkeypatch.setattr(Lookup, "guess", lambda self: Guess())
    costs["guess"], runner, guesser = guess, FakeRunner(200), Guesser(200, width=1)
    one = replace(job([1, 2], 128), sampling=Sampling(logit_bias={0: -100}, seed=1))
    run_jobs(engine_with(runner, guesser), one)
    rows = sum(chunk.drafted for step in runner.steps for chunk in step)
    assert len(runner.steps) == 128
    assert 0 < len(guesser.steps) * guess + rows * costs["row"] < 0.03 * 128  # of 5%, the rest is for catching up


def test_the_draft_is_tried_again_after_a_stall(monkeypatch):
    seconds = chain([3], repeat(0.05))
    monkeypatch.setattr(draft_model, "follow", lambda known, _: follow(known, next(seconds)))
    runner = FakeRunner(200)
    run_jobs(engine_with(runner, Guesser(200)), replace(job([1, 2], 600), sampling=Sampling(seed=1)))
    assert len(runner.steps) < 300


def test_a_slow_first_step_is_corrected_by_steps_with_drafts(costs):
    lengths = DraftLengths()
    lengths.plain_seconds[1] = 10
    for _ in range(30):
        lengths.observe(1, 2, 0)
    assert lengths.plain_seconds[1] == pytest.approx(1 + 2 * costs["row"], abs=0.02)


def test_prompt_lookup_goes_first_where_it_does_better():
    runner, guesser = FakeRunner(200), Guesser(200, noise=0.6)
    one = job([1, 2], 400)
    run_jobs(engine_with(runner, guesser), replace(one, prediction=alone(one, 0)))
    assert len(runner.steps) < 40
    assert len(guesser.steps) < 10


def test_a_draft_that_fails_is_dropped_and_the_reply_goes_on(caplog):
    guesser, one = Guesser(100, noise=np.nan), job([1, 2], 50)
    assert tokens_of(run_jobs(engine_with(FakeRunner(100), guesser), one)[0]) == alone(one, 0)
    assert caplog.text.count("The draft model failed") == len(guesser.steps) == 1
