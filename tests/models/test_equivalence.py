"""How the engine schedules a request must not change its logits. Through the real runner."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.models import PROSE, TEXT_MODEL, VISION_MODEL, new_engine, only, run_jobs
from tests.support.pictures import number_png
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.engine.job import Job, Started, Token
from vinotap_service.engine.runner import Chunk
from vinotap_service.engine.sampling import Sampler, Sampling
from vinotap_service.tasks.generate.request import Request

TOLERANCE = 0.05


class Rig:
    def __init__(self, model):
        loaded = models.load(model, weights="fp16", kv_cache_mb=64, engine="paged")
        self.runner, served = loaded.runner, models.Stages(loaded)
        encoded, encode = {}, self.runner.encode  # a cold engine for each run need not mean a slow one
        self.runner.encode = lambda tile: (
            encoded.get(tile.key) if tile.key in encoded else encoded.setdefault(tile.key, encode(tile))
        )
        self.jobs = []
        for index, length in enumerate((700, 40, 170)):
            pictures = (Picture(number_png(index), "low"),) if served.card.vision else ()
            request = Request([Message("user", (*pictures, PROSE[index * 500 :][:length]))])
            self.jobs.append(Job(served.job(request).prompt, Sampling(seed=index), 12))

    def logits(self, engine, *jobs):
        """Each job's logits at each of its tokens, with the tokens forced so that runs can be compared."""
        seen = {}

        def pick(sampler, logits):
            rows = seen.setdefault(sampler, [])
            rows.append(logits.copy())
            return 1000 + 7 * len(rows)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "pick", pick)
            self.updates = run_jobs(engine, *jobs)
        return [np.stack([rows for one, rows in seen.items() if one._sampling is job.sampling]) for job in jobs]


@pytest.fixture(
    scope="module",
    params=[
        *(TEXT_MODEL, "lfm2", "gemma4"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in (VISION_MODEL, "gemma4_both_ways")),
    ],
)
def rig(request, tiny):
    rig = Rig(request.param if "/" in request.param else tiny(request.param).export)
    rig.alone = [rig.logits(new_engine(rig.runner), job)[0] for job in rig.jobs]
    assert np.abs(rig.alone[0] - rig.alone[1]).max() > 20 * TOLERANCE
    return rig


def assert_close(logits, expected):
    for got, wanted in zip(logits, expected, strict=True):
        assert np.abs(got - wanted).max() < TOLERANCE


def test_batched_equals_alone(rig):
    assert_close(rig.logits(new_engine(rig.runner, step_tokens=1024), *rig.jobs), rig.alone)


def test_chunked_equals_whole(rig):
    assert_close(rig.logits(new_engine(rig.runner, step_tokens=13), *rig.jobs), rig.alone)


def test_cached_equals_cold(rig):
    engine = new_engine(rig.runner)
    rig.logits(engine, *rig.jobs)
    assert_close(rig.logits(engine, *rig.jobs), rig.alone)
    assert only(Started, rig.updates[0])[0].cached_tokens >= 64


def test_a_prompt_of_whole_blocks_can_be_hit_again_and_again(rig):
    prompt = rig.jobs[0].prompt
    assert len(prompt.tokens) >= 128
    job, engine = replace(rig.jobs[0], prompt=replace(prompt, tokens=prompt.tokens[:128])), new_engine(rig.runner)
    cold = rig.logits(engine, job)
    for _ in range(2):
        assert_close(rig.logits(engine, job), cold)
        assert only(Started, rig.updates[0])[0].cached_tokens == 96


def test_forked_equals_alone(rig):
    [forks] = rig.logits(new_engine(rig.runner), replace(rig.jobs[0], choices=3))
    assert_close(forks, [rig.alone[0][0]] * 3)
    assert len(only(Token, rig.updates[0])) == 36


def test_recomputed_equals_uninterrupted(rig):
    engine = new_engine(rig.runner, max_sequences=1, turn_tokens=1)
    resume = engine._scheduler._resume

    def resume_briefly(sequence):
        if resumed := resume(sequence):
            sequence.turn_ends_at = len(sequence.tokens) + 5
        return resumed

    engine._scheduler._resume = resume_briefly
    assert_close(rig.logits(engine, *rig.jobs), rig.alone)
    assert engine.load().preemptions >= 3


@pytest.mark.parametrize("kernels", ["auto", "openvino"])
def test_at_the_default_settings_a_replys_logits_are_the_same_alone_batched_and_drafted(kernels):
    loaded = models.load(TEXT_MODEL, threads=2, kernels=kernels)
    runner, tokens, blocks = loaded.runner, loaded.folder.tokenizer.encode(PROSE[:1000]), [[0, 1, 2, 3]]
    runner.run([Chunk(tokens[:90], 0, blocks, 1)])

    def one_by_one(*company):
        return [runner.run([Chunk([tokens[at]], at, blocks, 1), *company])[0].copy() for at in range(90, 100)]

    # With VNNI, activations are rounded to 8 bits, which would blow up any difference. Without it, sums are in
    # float32 and their order depends on the number of rows.
    allowed = 0 if "avx512_vnni" in Path("/proc/cpuinfo").read_text() else TOLERANCE
    alone = np.array(one_by_one())
    assert np.abs(one_by_one(Chunk([7], 0, [[4]], 1), Chunk(tokens[:20], 0, [[5]], 1)) - alone).max() <= allowed
    assert np.abs(runner.run([Chunk(tokens[90:100], 90, blocks, 10, drafted=9)]) - alone).max() <= allowed
