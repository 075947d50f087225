from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from vinotap_service.engine.logprobs import LOWEST_LOGPROB, score
from vinotap_service.engine.sampling import Sampler, Sampling, candidates

LOGITS = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]))


def distribution(logits, sampling):
    tokens, weights = candidates(logits, sampling)
    probabilities = np.zeros(len(logits))
    probabilities[slice(None) if tokens is None else tokens] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize("seed", range(60))
def test_the_filters_agree_with_transformers(seed):
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=2000) * rng.choice([0.5, 3, 8])).astype(np.float32)
    temperature, top_p, min_p = rng.uniform(0.3, 2), rng.choice([1, 0.95, 0.5]), rng.choice([0, 0.1])
    top_k = int(rng.choice([2000, 50, 3]))
    reference = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        reference = warper(None, reference)
    ours = distribution(logits, Sampling(temperature, top_k, top_p, min_p))
    np.testing.assert_allclose(ours, reference.softmax(-1)[0], atol=1e-5)


@pytest.mark.parametrize("top_k", [0, 3])
def test_draws_follow_the_distribution(top_k):
    sampling = Sampling(temperature=0.8, top_k=top_k, seed=5)
    sampler, expected = Sampler(sampling, [], 0), distribution(LOGITS, sampling)
    counts = Counter(sampler.pick(LOGITS) for _ in range(10_000))
    assert sorted(counts) == np.flatnonzero(expected).tolist()
    shares = expected[sorted(counts)] / expected.sum()
    assert chisquare([counts[token] for token in sorted(counts)], shares * 10_000).pvalue > 0.01


@pytest.mark.parametrize(
    "edge",
    [{"temperature": 0}, {"temperature": 1e-300}, {"temperature": 1e-4}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_each_edge_leaves_the_likeliest_token(edge):
    sampler = Sampler(Sampling(**edge), [], 0)
    assert {sampler.pick(LOGITS) for _ in range(50)} == {1}


def test_penalties_and_bias():
    sampling = Sampling(0, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: -1})
    sampler = Sampler(sampling, prompt=[0, 0, 1], choice=0)
    sampler.count(2)
    sampler.count(2)
    logits = np.float32([4, -4, 4, 4])
    # The prompt counts for the repetition penalty only.
    assert sampler.adjust(logits).tolist() == [2, -8, 2 - 0.5 - 2 * 0.25, 3]
    assert logits.tolist() == [4, -4, 4, 4]


def test_seeds_decide_the_draws():
    def draws(seed, choice=0):
        sampler = Sampler(Sampling(seed=seed), [], choice)
        return tuple(sampler.pick(LOGITS) for _ in range(60))

    assert draws(-1) == draws(-1)
    assert len({draws(-1), draws(1), draws(0), draws(0, choice=1), draws(None), draws(None)}) == 6


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_an_error(temperature):
    with pytest.raises(FloatingPointError):
        Sampler(Sampling(temperature), [], 0).pick(np.float32([1, np.nan, 2]))


def test_scores_are_finite_and_ordered():
    scored = score(np.append(LOGITS, np.float32(-np.inf)), token=5, top_count=2)
    assert scored.logprob == LOWEST_LOGPROB
    assert scored.top == [(1, pytest.approx(np.log(0.4))), (3, pytest.approx(np.log(0.3)))]
