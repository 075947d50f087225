import random

import pytest

from tests.support.fake_runner import FakeRunner
from tests.support.models import new_engine, only, run_jobs
from vinotap_service.engine.decoding.acceptance import Guess
from vinotap_service.engine.decoding.draft_lengths import DraftLengths
from vinotap_service.engine.decoding.prompt_lookup import Lookup
from vinotap_service.engine.job import Job, Prompt, Token
from vinotap_service.engine.sampling import Sampling


def test_the_guess_follows_the_longest_match():
    assert Lookup([1, 2, 3, 4, 9, 0, 3, 4, 8, 1, 2, 3, 4], []).guess().tokens[:2] == [9, 0]
    assert Lookup([1, 2, 3, 4], []).guess().tokens == []


def test_a_prediction_is_followed_from_its_start_and_again_after_an_edit():
    tokens = [1, 2, 3]
    lookup = Lookup(tokens, [10, 11, 12, 13, 14, 15])
    assert lookup.guess().tokens == [10, 11, 12, 13, 14, 15]
    tokens += [10, 99, 12, 13]
    assert lookup.guess().tokens == [14, 15]


def chances_along(tokens):
    grown = tokens[:1]
    lookup, chances = Lookup(grown, []), []
    for token in tokens[1:]:
        grown.append(token)
        chances += lookup.guess().chances[:1]
    return chances


def test_chances_follow_the_replys_own_record():
    rng = random.Random(0)
    assert chances_along(list(range(50)) * 3)[-1] > 0.95
    assert max(chances_along([rng.randrange(30) for _ in range(2000)])[-100:]) < 0.3


def taught(row_cost):
    drafter = DraftLengths()
    for _ in range(50):
        drafter.observe(1, 0, 1.0)
        for rows in range(1, 25):
            drafter.observe(1, rows, 1 + rows * row_cost)
    return drafter


def test_a_draft_is_as_long_as_its_chances_and_the_measured_cost_allow():
    def length(drafter, chance, spare_rows=99):
        return drafter.choose([Guess([0] * 20, [chance ** (i + 1) for i in range(20)])], spare_rows)[0]

    assert length(taught(0.02), 0.9) > length(taught(0.3), 0.9) > length(taught(0.3), 0.5) > 0
    assert length(taught(0.3), 0.2) == 0
    assert length(taught(0.02), 0.9, spare_rows=3) == 3


@pytest.mark.parametrize(("choices", "speculation", "drafts"), [(1, True, True), (16, True, False), (1, False, False)])
def test_it_steps_aside_when_the_batch_is_full_or_it_is_turned_off(choices, speculation, drafts):
    runner, always_five = FakeRunner(block_count=400), Sampling(0, logit_bias={5: 100})
    [updates] = run_jobs(new_engine(runner, speculation=speculation), Job(Prompt([5] * 9), always_five, 60, choices))
    assert [token.id for token in only(Token, updates)] == [5] * 60 * choices
    assert (len(runner.steps) < 60) == drafts
