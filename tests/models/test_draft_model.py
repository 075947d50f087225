"""Speculation with a real draft model."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from tests.support import models
from tests.support.api import HttpApi, picture, user
from tests.support.fake_jobs import tokens_of
from tests.support.in_process import LocalService
from tests.support.models import GPT2_MODEL, PROSE, TEXT_MODEL, VISION_MODEL, new_engine, only, run_jobs
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import run_vinotap
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Message
from vinotap_service.config.schema import ModelOptions, SamplingOptions
from vinotap_service.engine.decoding import draft_model
from vinotap_service.engine.decoding.draft_lengths import DraftLengths
from vinotap_service.engine.job import Job, Prompt, Token
from vinotap_service.engine.runner import Chunk, Draft, tables_for
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import StartupError
from vinotap_service.models.loading import load_draft
from vinotap_service.models.store.drafts import prepare_draft
from vinotap_service.models.store.files import ModelFiles, read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.tasks.generate.request import Output, Request

QUICK = {"int4_method": "rtn", "kernels": "native"}


@pytest.fixture(autouse=True)
def cheap_guesses(monkeypatch):
    """In place of the clock, by which a draft of the model's own size would never pay."""
    observe = DraftLengths.observe
    monkeypatch.setattr(draft_model, "follow", lambda known, seconds: 1e-4)
    monkeypatch.setattr(DraftLengths, "observe", lambda self, batch, rows, _: observe(self, batch, rows, 1 + rows / 30))


def options(draft):
    return ModelOptions(cache_dir=models.CACHE_DIR, threads=models.THREADS, draft_model=str(draft), **QUICK)


@pytest.fixture(scope="module")
def pair():
    """The model in int8, and itself in int4 as the draft."""
    loaded = models.load(TEXT_MODEL, **QUICK)
    return loaded, load_draft(loaded, options(TEXT_MODEL))


def steps_of(updates):
    return len({token.at for token in only(Token, updates)})


def assert_same_replies(loaded, draft, requests):
    served = models.Stages(loaded)
    jobs = [served.job(request) for request in requests]
    plain = run_jobs(new_engine(loaded.runner, speculation=False), *jobs, guide=served.guide)
    drafted = run_jobs(new_engine(loaded.runner, draft=draft), *jobs, guide=served.guide)
    for job, without, with_it in zip(jobs, plain, drafted, strict=True):
        for choice in range(job.choices):
            assert tokens_of(with_it, choice) == tokens_of(without, choice)
        assert steps_of(with_it) < 0.75 * steps_of(without)


def request(text, n=1, output=None, **sampling):
    options = SamplingOptions(max_tokens=60, **sampling)
    return Request([Message("user", (text,))], sampling=options, seed=1, output=Output(n, format=output))


def test_replies_are_the_same_and_take_fewer_steps(pair):
    loaded, draft = pair
    assert draft.runner.vocabulary_size < draft.target_vocabulary
    requests = [
        request("Why is the sky blue?", temperature=0),
        request("Write a story about a fox.", n=2, temperature=0.8),
        request("Give advice on sleep.", temperature=0.8, top_p=0.9, repetition_penalty=1.1),
        request("Describe Rome.", output=OutputFormat("regex", "([A-Za-z ,]{20,90}\\.){9}"), temperature=0),
    ]
    assert_same_replies(loaded, draft, requests)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "gemma3_text"])
def test_both_models_may_have_recurrent_state_or_a_window(tiny, name):
    loaded, other = (models.load(tiny(name).export, ov_config={"KV_CACHE_PRECISION": "f32"}) for _ in range(2))
    width = loaded.runner.vocabulary_size
    requests = [request(PROSE[:length], temperature=1) for length in (200, 900)]
    assert_same_replies(loaded, Draft(other.runner, other.context_length, width, width), requests)


def test_sampled_tokens_follow_the_large_models_own_probabilities(pair):
    """The draft first guesses the third token, so the test is of three, among which `logit_bias` leaves few paths."""
    (loaded, draft), words = pair, [260, 253, 284]  # " the", " a" and " and"
    runner, prompt = loaded.runner, loaded.folder.tokenizer.encode("She looked at")
    paths = {(): 1.0}
    for _ in range(3):
        for path in list(paths):
            [logits] = runner.run([Chunk([*prompt, *path], 0, tables_for(runner, [0]), 1)])
            before, chances = paths.pop(path), softmax(logits[words].astype(float) / 2)
            paths |= {(*path, word): before * chance for word, chance in zip(words, chances, strict=True)}

    engine, counts, steps = new_engine(runner, draft=draft), Counter(), 0
    for seed in range(100):
        sampling = Sampling(2, top_k=3, logit_bias=dict.fromkeys(words, 100), seed=seed)
        [updates] = run_jobs(engine, Job(Prompt(prompt), sampling, 3, choices=6))
        counts.update(tuple(tokens_of(updates, choice)) for choice in range(6))
        steps += sum(steps_of([one for one in only(Token, updates) if one.choice == choice]) for choice in range(6))
    assert steps < 2.5 * counts.total()  # most guesses were accepted
    common = [path for path, chance in paths.items() if chance * counts.total() >= 5]
    seen, expected = np.array([[counts[path], paths[path] * counts.total()] for path in common]).T
    assert len(common) > 5
    assert chisquare([*seen, counts.total() - seen.sum()], [*expected, counts.total() - expected.sum()]).pvalue > 0.01


def test_a_text_draft_serves_a_vision_model():
    with LocalService(VISION_MODEL, "--draft-model", TEXT_MODEL, "--int4-method", "rtn") as service:
        messages = [user(picture(number_png(906)), NUMBER_QUESTION)]
        assert "906" in HttpApi(service).ask(messages).text
        assert HttpApi(service).ask([user("Tell me about cats.")], max_tokens=30).text


def test_a_draft_that_does_not_fit_is_not_even_converted(tiny_export, tmp_path):
    folder, stages = models.load(TEXT_MODEL).folder, []
    tokenizer, light = read_tokenizer(folder, models.CACHE_DIR), ModelFolder(tiny_export, "light")
    for draft, target, cause in [
        (GPT2_MODEL, folder, "another tokenizer"),
        (models.checkpoint(TEXT_MODEL), light, "is larger than light"),
    ]:
        with pytest.raises(StartupError, match=f"--draft-model: .*{cause}"):
            prepare_draft(replace(options(draft), cache_dir=tmp_path), ModelFiles(target, tokenizer), stages.append)
    assert not any(stage.startswith("Converting") for stage in stages)


def test_a_draft_that_does_not_fit_is_refused_at_start(tiny_export, tmp_path):
    for draft, cause in [
        (tmp_path / "absent", "--draft-model: "),
        (models.load(GPT2_MODEL, weights="fp16").folder.path, "another tokenizer"),
    ]:
        result = run_vinotap("prepare", tiny_export, "--draft-model", draft)
        assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    with pytest.raises(StartupError, match="is larger than"):
        load_draft(models.load(tiny_export), options(TEXT_MODEL))
    with pytest.raises(StartupError, match="fallback engine, so leave out --draft-model"):
        load_draft(models.load(tiny_export, engine="optimum"), options(tiny_export))
