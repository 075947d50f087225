"""Requests that are large, or whose replies are: honest ones work, and the others are refused by name."""

import itertools
import threading
from types import SimpleNamespace

import pytest

import vinotap
from tests.support.api import error_of, picture, user
from tests.support.hostile_requests import blank_png, huge_reply
from tests.support.in_process import LocalService
from tests.support.models import PROSE
from vinotap_service.chat import grammar
from vinotap_service.chat.grammar import GrammarCompiler
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.engine import guide
from vinotap_service.engine.core import Engine
from vinotap_service.engine.job import Started
from vinotap_service.tasks import outputs
from vinotap_service.worker.client import EngineClient

SCORED = {"logprobs": True, "top_logprobs": 20}
DEADLINE = {"budget": {"deadline_ms": 1000}, "max_tokens": 1}


@pytest.fixture(scope="module")
def small(tiny_export):
    with LocalService(tiny_export, "--max-reply-mb", 1, "--prepare-timeout", 400) as service:
        yield service


@pytest.fixture
def blocked(monkeypatch):
    """Makes a method wait until the test is over, or until the result is called."""
    over = threading.Event()

    def block(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: over.wait(60) and method(*arguments))
        return over.set

    yield block
    over.set()


def test_a_reply_that_is_sure_to_be_too_large_is_refused_before_any_work(small):
    before = small.metric("prompt_tokens_total")
    endless = {"n": 16, "max_tokens": 300, "ignore_eos": True, **SCORED}
    for error in (
        error_of(small.client.generate_unary, huge_reply()),
        error_of(small.client.generate_unary, "Hi", **endless),
    ):
        assert (error.reason, "1 MiB (--max-reply-mb)" in error.message) == ("LIMIT_EXCEEDED", True)
    assert small.metric("prompt_tokens_total") == before


def test_a_reply_that_grows_too_large_is_stopped_unless_it_is_streamed(small):
    options = {"n": 16, "max_tokens": 150, "logit_bias": {1000: 100}, **SCORED}
    before = small.metric("generated_tokens_total")
    assert "--max-reply-mb" in error_of(small.client.generate_unary, "Hi", **options).message
    assert 0 < small.metric("generated_tokens_total") - before < 16 * 150
    small.assert_serving()
    assert sum(len(event.logprobs) for event in small.client.generate("Hi", **options)) == 16 * 150
    assert 2**19 < small.client.generate_unary("Hi", **options | {"max_tokens": 60}).ByteSize() < 2**20


def test_a_long_echo_is_one_whole_event_for_each_choice(small):
    prompt, options = f"🐢 {PROSE[:2000]}", {"n": 2, "echo": True, "logprobs": True, "top_logprobs": 2, "max_tokens": 1}
    events = [event for event in small.client.generate(prompt, **options) if event.HasField("echo")]
    assert [event.choice for event in events] == [0, 1]
    for index, choice in enumerate(small.client.generate_unary(prompt, logit_bias={1000: 100}, **options).choices):
        scored = events[index].logprobs
        assert events[index].echo == prompt
        assert [one.token.id for one in scored] == small.client.tokenize(prompt)
        assert [one.text_offset for one in choice.logprobs] == [*(one.text_offset for one in scored), len(prompt)]
        assert {len(one.top) for one in scored[1:]} == {2}


def test_few_prompts_are_scored_at_once(small, monkeypatch):
    submit, at_once = EngineClient.submit, []
    monkeypatch.setattr(outputs, "_SCORED_TOKENS", 100)
    monkeypatch.setattr(
        EngineClient, "submit", lambda self, *job: at_once.append(len(self.active) + 1) or submit(self, *job)
    )
    prompts = [{"tokens": {"ids": [1000] * length}} for length in (40, 40, 40, 40, 120)]
    request = vinotap.v1.generation_pb2.GenerateRequest(prompts=prompts, echo=True, logprobs=True, max_tokens=0)
    assert [len(one.logprobs) for one in small.client.generate_unary(request).choices] == [40, 40, 40, 40, 120]
    assert (max(at_once), at_once[-1]) == (2, 1)


@pytest.mark.parametrize("count", [3000, 30_000])
def test_thousands_of_choices(text, count):
    names = ["".join(letters).title() for letters in itertools.product("bdfgklmnprstvz", "aeiou", repeat=3)]
    choices = [*names[: count // 2], "Pa", "Paris", "Parisian", *names[-count // 2 :]]
    question = [user("What is the capital of France? Answer with one word.")]
    reply = text.ask(question, response_format={"type": "choice", "choice": choices})
    assert (reply.text, reply.finish) == ("Paris", "stop")


def test_a_choice_may_be_empty(small):
    for choices in [""], ["", "a"]:
        assert (
            small.client.generate_unary("Hi", output_format={"choice": {"values": choices}}).choices[0].text in choices
        )


def test_a_bias_for_the_whole_vocabulary(text):
    [turtle] = text.server.client.tokenize(" turtle")
    even = dict.fromkeys(range(49_152), -50)
    assert text.ask("Once upon", max_tokens=3, logit_bias=even | {turtle: 50}).text == " turtle" * 3
    assert text.ask("Once upon", max_tokens=2, logit_bias=even).text == " a time"
    assert text.refusal("Once upon", logit_bias=even | {49_151: -101}).param == "logit_bias"


def test_a_grammar_that_takes_too_long_to_compile_or_to_follow_is_refused(small, monkeypatch):
    monkeypatch.setattr(guide, "_SAVED_SECONDS", 1e-9)
    error = error_of(small.client.generate_unary, "Hi", output_format={"regex": "[a-z]{99}"})
    assert (error.reason, "too long for each token" in error.message) == ("UNSUPPORTED", True)
    clock = itertools.count(step=11)  # each grammar seems to take eleven seconds
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    error = error_of(small.client.generate_unary, "Hi", output_format={"regex": "[a-z]{98}"})
    assert (error.field, "too large, and takes over 10 s" in error.message) == ("output_format", True)


def test_a_picture_of_one_long_row_is_refused_from_its_header(vision):
    for size in (40_000_000, 1), (1, 1_000_001):
        refusal = vision.refusal([user(picture(blank_png(*size)))])
        assert (refusal.code, "a side may have 1,000,000" in refusal.message) == ("invalid_image", True)


def test_a_stop_string_may_have_any_length(text):
    assert text.ask("Hi", stop=[" " * 100_000], max_tokens=1).finish == "length"


@pytest.mark.parametrize(
    ("owner", "method", "words"), [(GrammarCompiler, "write", "its grammar"), (ChatTemplate, "render", "its chat")]
)
def test_a_deadline_bounds_the_wait_for_a_helper(small, blocked, owner, method, words):
    blocked(owner, method)
    options = {"output_format": {"regex": "late"}} if method == "write" else {}
    error = error_of(small.client.generate_unary, [vinotap.user("Hi")], **options, **DEADLINE)
    assert (error.reason, f"waited for {words}" in error.message) == ("OVERLOADED", True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_deadline_that_passes_before_the_first_token_is_a_429(small, blocked, stream):
    release, body = blocked(Engine, "step"), {"prompt": "Hi", "echo": True, "stream": stream}
    response = small.http.post("/v1/completions", json=body, headers={"x-deadline-ms": "1000"})
    assert (response.status_code, response.headers.get("retry-after")) == (429, "1")
    assert "before the first token" in response.text
    release()
    small.assert_serving()


def test_a_cached_grammar_waits_for_no_compilation(small, blocked):
    options = {"output_format": {"regex": "known"}, "timeout": 20}
    small.client.generate_unary("Hi", **options)
    blocked(GrammarCompiler, "matcher")
    assert small.client.generate_unary("Hi", **options).choices[0].text == "known"


def test_a_prompt_that_has_begun_is_charged_though_its_deadline_gives_a_429(small, monkeypatch):
    route, before = EngineClient._route, small.metric("tenant_prompt_tokens_total")

    def route_no_token(client, step):
        route(client, step._replace(updates=[one for one in step.updates if isinstance(one[1], Started)]))

    monkeypatch.setattr(EngineClient, "_route", route_no_token)
    assert "before the first token" in error_of(small.client.generate_unary, "Hi there", **DEADLINE).message
    assert small.metric("tenant_prompt_tokens_total") == before + len(small.client.tokenize("Hi there"))
