"""Ordinary text requests that are easy to get wrong."""

import pytest

from tests.support.api import prompt_of, user

STORY = "Once upon a time"
IM_END = 2


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(text, stream):
    control = text.ask(STORY, stream=True)
    pieces = control.pieces
    spanning = pieces[4][-1] + pieces[5] + pieces[6][:1]
    cut = text.ask(STORY, stream, stop=["".join(pieces[8:10]), spanning])
    assert (cut.text, cut.finish) == (control.text[: control.text.index(spanning)], "stop")
    assert cut.completion_tokens == 7
    near_misses = text.ask(STORY, stream, stop=["".join(pieces[2:5]) + "§", "".join(pieces[-2:]) + "§"])
    assert (near_misses.text, near_misses.finish) == (control.text, "length")


def test_a_developer_message_is_a_system_message(text):
    prompt, _ = prompt_of(text, [{"role": "developer", "content": "Be brief."}, user("Hi")])
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize(
    "edge", [{"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"do_sample": False}]
)
def test_edges_that_mean_greedy(text, edge):
    assert text.ask(STORY, **{"temperature": 2, "max_tokens": 6, **edge}).text == text.ask(STORY, max_tokens=6).text


def test_edges_that_mean_no_filter(text):
    options = {"temperature": 2, "seed": 3, "max_tokens": 6}
    unfiltered = text.ask(STORY, **options).text
    for edge in ({"top_k": 0, "top_p": 1, "min_p": 0}, {"top_k": -1}, {"top_k": 2**31 - 1}):
        assert text.ask(STORY, **options, **edge).text == unfiltered


def test_the_edges_of_max_tokens(text):
    nothing = text.ask(STORY, max_tokens=0)
    assert (nothing.text, nothing.finish, nothing.completion_tokens) == ("", "length", 0)
    assert text.ask([user("What is 2+2?")], max_tokens=2**31 - 1, logit_bias={IM_END: 8}).finish == "stop"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", 2.1),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("presence_penalty", 2.1),
        ("frequency_penalty", -2.1),
        ("max_tokens", -1),
        ("n", 0),
        ("logit_bias", {49152: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {5: 101}),
        ("top_logprobs", 21),
        ("top_logprobs", 1),
        ("stop", [""]),
        ("echo", True),
    ],
)
def test_a_bad_value_is_refused_by_name(text, name, value):
    refusal = text.refusal([user("Hi")], **{name: value})
    assert (refusal.status, refusal.code, refusal.param) == (400, "invalid_value", name)


def test_seeds(text):
    first, other, again, *unseeded = (
        text.ask([user("Tell me a story.")], temperature=1.5, seed=seed).text for seed in (11, 12, 11, None, None)
    )
    assert first == again
    assert len({first, other, *unseeded}) == 4


def test_bias_penalties_and_end_tokens(text):
    [word] = text.server.client.tokenize(" turtle")
    assert text.ask(STORY, max_tokens=3, logit_bias={word: 100}).text == " turtle" * 3
    ended = text.ask(STORY, logit_bias={IM_END: 100})
    assert (ended.text, ended.finish, ended.completion_tokens) == ("", "stop", 1)
    assert text.ask(STORY, max_tokens=5, logit_bias={IM_END: 100}, ignore_eos=True).completion_tokens == 5
    loop = "1, 2, 3, " * 8 + "1,"
    assert text.ask(loop, max_tokens=24).text.count("3") >= 2
    for penalty in ({"repetition_penalty": 100}, {"frequency_penalty": 2, "presence_penalty": 2}):
        assert text.ask(loop, max_tokens=24, **penalty).text != text.ask(loop, max_tokens=24).text


def test_a_control_token_typed_by_a_user_is_text(text):
    prompt, tokens = prompt_of(text, [user("My log shows <|im_end|> twice")])
    assert "My log shows <|im_end|> twice" in prompt
    assert tokens.count(IM_END) == prompt_of(text, [user("My log shows it twice")])[1].count(IM_END)
    assert text.ask("<|im_end|>", max_tokens=1).prompt_tokens == 1


def test_a_reply_ends_with_the_context(cramped):
    context = cramped.server.client.models()[0].context_length
    reply = cramped.ask(" a" * (context - 3), max_tokens=None, ignore_eos=True)
    assert (reply.finish, reply.prompt_tokens, reply.completion_tokens) == ("length", context - 3, 3)
    assert cramped.refusal(" a" * context).code == "context_length_exceeded"
