"""Text requests through gRPC and HTTP: each kind of field and error, and that a stream equals the whole reply."""

import uuid

import pytest

from tests.support.api import prompt_of, user
from tests.support.models import PROSE

STORY = "Once upon a time"


def test_characters_of_several_tokens(text):
    texts = []
    for count in range(1, 9):
        whole, streamed = (text.ask("🐢 ᚠ 🐢 ᚠ 🐢", stream, max_tokens=count) for stream in (False, True))
        assert whole.text == streamed.text
        assert whole.completion_tokens == count
        texts.append(whole.text)
    assert not texts[-1].isascii()
    assert "\ufffd" not in texts[-1]
    assert all(texts[-1].startswith(shorter) for shorter in texts)


def test_usage_on_a_cache_hit(text):
    prompt = f"{uuid.uuid4()} {PROSE[:1500]}"
    cold, warm = text.ask(prompt, max_tokens=4), text.ask(prompt, stream=True, max_tokens=4)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (cold.prompt_tokens - 1) // 32 * 32)
    assert (warm.prompt_tokens, warm.text) == (cold.prompt_tokens, cold.text)


def test_content_shapes(text):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        user("first", "second", "third"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
    ]
    prompt, _ = prompt_of(text, messages)
    assert "first\nsecond\nthird" in prompt
    assert prompt.index("weather") < prompt.index("Oslo") < prompt.index("Rain")
    assert "None" not in prompt


@pytest.mark.parametrize(
    "edges",
    [
        {"presence_penalty": -2, "frequency_penalty": -2, "repetition_penalty": 0.01, "seed": -(2**63)},
        {"presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 100, "seed": 2**63 - 1},
        {"logit_bias": {0: -100, 49151: 100}, "n": 16},
    ],
)
def test_the_other_edges_give_a_whole_reply(text, edges):
    options = {"temperature": 2, "max_tokens": 3, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    reply = text.ask([user("Hi")], **options, **edges)
    assert list(reply.finishes.values()) == ["length"] * edges.get("n", 1)


def test_empty_input(text):
    assert (text.refusal("").status, text.refusal("").param) == (400, "prompt")
    assert (text.refusal([]).status, text.refusal([]).param) == (400, "messages")
    assert text.ask([{"role": "user", "content": ""}], max_tokens=2).completion_tokens == 2


def test_choices_differ_and_a_seed_repeats_them(text):
    whole, streamed = (
        text.ask(STORY, stream, temperature=1.5, seed=1, n=3, ignore_eos=True) for stream in (False, True)
    )
    assert whole.texts == streamed.texts
    assert len(set(whole.texts.values())) == 3
    assert (whole.prompt_tokens, whole.completion_tokens) == (4, 48)


@pytest.mark.parametrize(
    "source", ["word " * 9000, [user("word " * 9000)], "word " * 1_600_000], ids=["raw", "chat", "huge"]
)
def test_a_prompt_that_is_too_long(text, source):
    refusal = text.refusal(source)
    assert (refusal.status, refusal.code) == (400, "context_length_exceeded")
    assert refusal.message.startswith("This model's maximum context length is 8192 tokens")
