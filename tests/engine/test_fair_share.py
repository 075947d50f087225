"""How steps and places are divided between tenants, on a clock that only the steps advance."""

import itertools
import time
from collections import Counter

import numpy as np
import pytest

from tests.support.fake_jobs import job, tile
from tests.support.fake_runner import VOCABULARY, FakeRunner
from tests.support.models import new_engine
from vinotap_service.engine.job import Finished, Token

LONE_STEP, TILE_SECONDS = 0.011, 0.5
NAMES = itertools.count()  # so that no prompt is cached


class Machine(FakeRunner):
    """The runner and its costs: a step takes 10 ms, and 1 ms more for each token."""

    def __init__(self, monkeypatch, blocks=20_000, **config):
        super().__init__(blocks)
        self.now, self.tokens = 100.0, Counter()
        self.engine = new_engine(self, self, **{"speculation": False, "equal_tokens_from": 24, **config})
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def run(self, chunks):
        self.now += self.step("", [(0, len(chunk.tokens)) for chunk in chunks])
        return np.zeros((sum(chunk.logit_rows for chunk in chunks), VOCABULARY), np.float32)

    def encode(self, tile):
        self.now += TILE_SECONDS
        return super().encode(tile)

    def step(self, variant, spans):
        return 0.01 + 0.001 * sum(length for _, length in spans)

    def picture(self, tokens):
        return TILE_SECONDS * bool(tokens)

    def observe_step(self, *seen):
        pass

    observe_picture = observe_step

    def serve(self, seconds, *callers):
        """Each caller is a function that makes a job. It sends the next two steps after the last has ended."""
        end, live, resting = self.now + seconds, {}, [[], list(callers)]
        while self.now < end:
            for caller in resting.pop():
                self.engine.submit(new := caller())
                live[new] = caller, new.choices
            resting.insert(0, [])
            for one, update in self.engine.step():
                self.tokens[one] += isinstance(update, Token)
                if isinstance(update, Finished) and one in live:
                    caller, choices = live.pop(one)
                    if choices > 1:
                        live[one] = caller, choices - 1
                    else:
                        resting[0].append(caller)

    def finish(self, one):
        """The seconds that a job takes."""
        began = self.now
        self.engine.submit(one)
        while not any(owner is one and isinstance(update, Finished) for owner, update in self.engine.step()):
            assert self.now < began + 60
        return self.now - began

    def tokens_of(self, tenant, priority=0):
        return sum(count for one, count in self.tokens.items() if (one.tenant, one.priority) == (tenant, priority))


def caller(tenant, prompt=8, reply=64, images=0, **options):
    def send():
        tiles = [(4 * index, tile(index)) for index in range(images)]
        return job([1] * prompt, reply, tiles, tenant=tenant, cache_scope=b"%d" % next(NAMES), **options)

    return send


HOGS = {
    "streams": [caller("hog")] * 32,
    "choices": [caller("hog", choices=16)] * 32,
    "prompts": [caller("hog", prompt=2000, reply=1)] * 8,
    "images": [caller("hog", prompt=65, reply=1, images=16)] * 4,
    "latency targets": [caller("hog", token_seconds=0.012)] * 4,
    "suggestions": [caller("hog", prompt=1000, reply=20, priority=1)] * 4,
}


@pytest.mark.parametrize(("prompt", "reply"), [(8, 16), (30, 32), (100, 200)])
@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("choices", [1, 16])
def test_a_crowd_of_one_tenant_leaves_another_about_half_of_the_tokens(monkeypatch, choices, streams, prompt, reply):
    crowd = [caller("hog", prompt, choices=choices)] * 32
    (machine := Machine(monkeypatch)).serve(10, *crowd, *[caller("other", prompt, reply)] * streams)
    share = machine.tokens_of("other") / machine.tokens.total()
    assert share >= 0.4
    if share > 0.6:  # fair only if the crowd has spent its half of the time, on prompts
        (alone := Machine(monkeypatch)).serve(5, *crowd)
        assert machine.tokens_of("hog") >= 0.8 * alone.tokens.total()


@pytest.mark.parametrize("streams", [1, 16])
def test_a_crowd_of_long_prompts_and_another_tenant_each_keep_half_of_the_time(monkeypatch, streams):
    crowd, others, tokens = [caller("hog", prompt=500, reply=2)] * 32, [caller("other", reply=2000)] * streams, []
    for callers in crowd, others, crowd + others:
        (machine := Machine(monkeypatch)).serve(10, *callers)
        tokens.append((machine.tokens_of("hog"), machine.tokens_of("other")))
    assert tokens[2][0] >= 0.4 * tokens[0][0]
    assert tokens[2][1] >= 0.4 * tokens[1][1]


@pytest.mark.parametrize("hog", HOGS)
def test_whatever_one_tenant_asks_for_another_keeps_half_of_the_time(monkeypatch, hog):
    machine = Machine(monkeypatch, equal_tokens_from=None)
    machine.serve(20, *HOGS[hog], caller("other", reply=3000))
    assert machine.tokens_of("other") >= 0.45 * 20 / LONE_STEP
    assert any(one.tenant == "hog" and count for one, count in machine.tokens.items())


@pytest.mark.parametrize("hog", HOGS)
def test_a_short_request_is_hardly_delayed(monkeypatch, hog):
    machine = Machine(monkeypatch)
    idle = machine.finish(caller("other", reply=8)())
    machine.serve(2, *HOGS[hog])
    assert machine.finish(caller("other", reply=8)()) <= 1.3 * idle


def test_a_few_streams_of_several_tenants_still_share_their_steps(monkeypatch):
    together, apart = [
        (machine := Machine(monkeypatch), machine.serve(10, *(caller(one, reply=2000) for one in tenants)))[0]
        for tenants in ("aaaaaaa", "aaaabbc")
    ]
    assert apart.tokens.total() >= 0.9 * together.tokens.total()


@pytest.mark.parametrize(("context", "kept"), [(4, 0.8), (1000, 0.45)])
def test_an_editor_leaves_a_chat_of_its_own_tenant_most_of_its_speed(monkeypatch, context, kept):
    machine = Machine(monkeypatch)
    machine.serve(10, caller("", reply=2000), caller("", prompt=context, reply=20, priority=1))
    assert machine.tokens_of("") >= kept * 10 / LONE_STEP
    assert machine.tokens_of("", priority=1) >= 40


def test_a_suggestion_goes_before_running_streams(monkeypatch):
    machine, suggest = Machine(monkeypatch), caller("", prompt=4, reply=20, priority=1)
    idle = machine.finish(suggest())
    machine.serve(2, *[caller("", reply=2000)] * 16)
    assert machine.finish(suggest()) <= 1.3 * idle


@pytest.mark.parametrize("scarce", [{"max_sequences": 8}, {"blocks": 100}], ids=["places", "blocks"])
def test_a_tenant_that_holds_every_place_gives_one_up_at_once(monkeypatch, scarce):
    machine = Machine(monkeypatch, **scarce)
    machine.serve(0.5, *[caller("hog", prompt=30, reply=300, due=machine.now + 20, queue_by=0)] * 20)
    assert machine.finish(caller("other", prompt=30, reply=30)()) < 1


def test_a_series_of_new_tenants_starves_nobody(monkeypatch):
    machine = Machine(monkeypatch)
    machine.serve(10, caller("old", prompt=500, reply=1), *[lambda: caller(str(next(NAMES)), reply=40)()] * 3)
    assert machine.tokens_of("old") >= 2


def test_replies_with_about_the_same_deadline_share_their_time(monkeypatch):
    machine, jobs = Machine(monkeypatch), []
    for _ in range(12):
        jobs.append(
            caller("", prompt=30, reply=3000, due=(due := machine.now + 2), queue_by=due, expected_tokens=170)()
        )
        machine.engine.submit(jobs[-1])
        machine.serve(0.001)
    machine.serve(jobs[0].due - machine.now)
    assert min(machine.tokens[one] for one in jobs) >= 0.7 * machine.tokens.total() / 12


def test_a_far_later_deadline_waits_for_an_early_one(monkeypatch):
    machine = Machine(monkeypatch)
    machine.engine.submit(early := caller("", reply=80, due=machine.now + 1, expected_tokens=80)())
    machine.serve(0.001)
    machine.engine.submit(caller("", prompt=2000, due=machine.now + 10)())
    machine.serve(early.due - machine.now)
    assert machine.tokens[early] == 80
