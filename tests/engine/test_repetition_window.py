"""The repetition penalty over only the latest tokens."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.fake_jobs import alone, job, tokens_of
from tests.support.fake_runner import FakeRunner
from tests.support.models import new_engine, run_jobs
from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.engine.sampling import Sampler, Sampling


@pytest.mark.parametrize(
    ("window", "weakened"), [(-1, [0, 1, 2, 3, 4]), (0, []), (1, [4]), (3, [2, 3, 4]), (2**31 - 1, [0, 1, 2, 3, 4])]
)
def test_the_window_slides_from_the_prompt_into_the_reply(window, weakened):
    sampler = Sampler(Sampling(repetition_penalty=2, repetition_window=window), [0, 1, 2], 0)
    sampler.count(3)
    sampler.count(4)
    assert sampler.adjust(np.full(6, 4, np.float32)).tolist() == [2 if token in weakened else 4 for token in range(6)]


@pytest.mark.parametrize("strategy", ["plain", "drafted", "lookahead"])
def test_every_strategy_gives_the_reply_that_one_token_at_a_time_gives(strategy):
    sampling = Sampling(0, repetition_penalty=50, repetition_window=5)
    one = replace(job([1, 2, 3, 1, 2], 40), sampling=sampling)
    if strategy == "lookahead":
        one = replace(one, decoding=LookaheadParams(candidates=3))
    expected = alone(one, 0)
    assert expected != alone(replace(one, sampling=replace(sampling, repetition_window=-1)), 0)
    if strategy == "drafted":  # with mistakes, so that rejected tokens could get into the window
        one = replace(one, prediction=[0 if at % 7 == 6 else token for at, token in enumerate(expected)])
    assert tokens_of(run_jobs(new_engine(FakeRunner(100)), one)[0]) == expected
