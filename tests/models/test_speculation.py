"""Speculation on the real runner. Drafts are scripted, so that every kind of rejection happens."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from scipy.stats import chi2_contingency

from tests.support import models
from tests.support.models import PROSE, new_engine, only, run_jobs
from tests.support.pictures import number_png
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.engine.decoding.acceptance import Guess
from vinotap_service.engine.decoding.draft_lengths import DraftLengths
from vinotap_service.engine.decoding.prompt_lookup import Lookup
from vinotap_service.engine.job import Job, Prompt, Started, Token
from vinotap_service.engine.sampling import Sampling
from vinotap_service.tasks.generate.request import Output, Request


@pytest.fixture(autouse=True)
def whole_drafts(monkeypatch):
    monkeypatch.setattr(DraftLengths, "choose", lambda self, guesses, *_: [len(guess.tokens) for guess in guesses])


def tokens_of(updates, choice=0):
    return [token for token in only(Token, updates) if token.choice == choice]


@pytest.mark.parametrize("output", [None, OutputFormat("regex", "([a-z]{2,9} and then ){40}")], ids=["free", "grammar"])
@pytest.mark.parametrize("name", ["qwen3", "lfm2", pytest.param("gemma4_both_ways", marks=pytest.mark.slow)])
def test_a_seeded_reply_is_the_same_with_drafts_and_leaves_a_sound_cache(tiny, name, output, monkeypatch):
    loaded, rng = models.load(tiny(name).export, ov_config={"KV_CACHE_PRECISION": "f32"}), random.Random(0)
    served = models.Stages(loaded)
    parts = (*[Picture(number_png(7), "low")] * served.card.vision, PROSE[:200])
    options = SamplingOptions(max_tokens=100, temperature=0.8, repetition_penalty=1.2)
    job = served.job(Request([Message("user", parts)], sampling=options, seed=1, output=Output(n=2, format=output)))
    [plain] = run_jobs(new_engine(loaded.runner, speculation=False), job, guide=served.guide)
    whole = [job.prompt.tokens + [token.id for token in tokens_of(plain, choice)] for choice in (0, 1)]
    follow_up = Job(replace(job.prompt, tokens=whole[0]), Sampling(0), 3, top_logprobs=0)
    [cold] = run_jobs(new_engine(loaded.runner, speculation=False), follow_up)

    def mostly_right(lookup):
        reply = next((one for one in whole if one[: len(lookup._tokens)] == lookup._tokens), [])
        return Guess([token if rng.random() < 0.85 else 99 for token in reply[len(lookup._tokens) :][:9]])

    monkeypatch.setattr(Lookup, "guess", mostly_right)
    [drafted] = run_jobs(engine := new_engine(loaded.runner), job, guide=served.guide)
    for choice in (0, 1):
        assert job.prompt.tokens + [token.id for token in tokens_of(drafted, choice)] == whole[choice]
    assert len({token.at for token in tokens_of(drafted)}) < len({token.at for token in tokens_of(plain)})
    [warm] = run_jobs(engine, follow_up)
    assert only(Started, warm)[0].cached_tokens > len(job.prompt.tokens) + 32
    expected = [token.score.logprob for token in tokens_of(cold)]
    assert [token.score.logprob for token in tokens_of(warm)] == pytest.approx(expected, abs=1e-3)


def test_sampling_follows_the_same_distribution(tiny_export, monkeypatch):
    runner = models.load(tiny_export).runner
    likeliest = Job(Prompt([10, 20, 30]), Sampling(0), 4)
    best = [token.id for token in tokens_of(run_jobs(new_engine(runner), likeliest)[0])]
    # A sampler that favoured its drafts would favour this path.
    monkeypatch.setattr(Lookup, "guess", lambda lookup: Guess(best[len(lookup._tokens) - 3 :]))

    def sample(seeds, speculation):
        engine, replies, steps = new_engine(runner, speculation=speculation), Counter(), 0
        for seed in seeds:
            [updates] = run_jobs(engine, replace(likeliest, sampling=Sampling(top_k=2, seed=seed), choices=8))
            for choice in range(8):
                replies[tuple(token.id for token in tokens_of(updates, choice))] += 1
                steps += len({token.at for token in tokens_of(updates, choice)})
        return replies, steps

    (plain, plain_steps), (drafted, drafted_steps) = sample(range(150), False), sample(range(150, 300), True)
    assert drafted_steps < 0.95 * plain_steps
    assert chi2_contingency([[counts[reply] for reply in plain | drafted] for counts in (plain, drafted)]).pvalue > 0.01
