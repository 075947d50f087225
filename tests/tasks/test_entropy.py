"""Future-entropy sampling as a request asks for it. tests/models/ checks its scores."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import HttpApi, checked, json_schema, picture, user
from tests.support.in_process import LocalService
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.schemas import strict_json, validate

STORY = [user("Write a story about the sea.")]


def post(service, **body):
    return validate(
        checked(service.http.post("/v1/chat/completions", json={"messages": STORY, "max_tokens": 8, **body})).json(),
        "CreateChatCompletionResponse",
    )


def test_a_schema_holds(text):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 2, "maxItems": 2}
    reply = text.ask(
        STORY, future_entropy={}, response_format=json_schema(schema), temperature=1, seed=1, max_tokens=60, n=2
    )
    assert [len(strict_json(one)) for one in reply.texts.values()] == [2, 2]


def test_a_picture_is_read(vision):
    assert "582" in vision.ask([user(picture(number_png(582)), NUMBER_QUESTION)], future_entropy={}).text


def test_it_shares_a_nearly_full_cache_and_changes_no_other_reply(cramped_service):
    def ask(index):
        options = {"future_entropy": {}, "n": 2} if index % 2 else {}
        return HttpApi(cramped_service).ask(f"{index}" + " a" * 150, max_tokens=24, ignore_eos=True, **options)

    with ThreadPoolExecutor(4) as pool:
        assert [reply.completion_tokens for reply in pool.map(ask, range(4))] == [24, 48, 24, 48]
    cramped_service.assert_serving()


def test_the_trace(text_service):
    wave = {"period": 4, "amplitude": 2, "offset": 0}
    tokens = post(text_service, future_entropy={"wave": wave, "candidates": 3, "trace": True})["choices"][0][
        "logprobs"
    ]["content"]
    assert [token["future_entropy"]["alpha"] for token in tokens[:4]] == pytest.approx([0, 1, 0, -1], abs=1e-9)
    for token in tokens:
        candidates = token["future_entropy"]["candidates"]
        assert token["token"] in [one["token"] for one in candidates[:3]]
        assert sum(one["score"] for one in candidates) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rule", "warns"),
    [
        ({}, False),
        ({"alpha": 0.69}, False),
        ({"alpha": 0.7}, True),
        ({"wave": {"offset": -0.1}}, False),
        ({"wave": {"offset": 0}}, True),
    ],
)
def test_a_wild_alpha_is_served_with_a_warning(text_service, rule, warns):
    assert ("warnings" in post(text_service, future_entropy=rule, max_tokens=1)["vinotap"]) == warns


@pytest.mark.parametrize(
    "rule", [{"alpha": 1.1}, {"top_n": 1}, {"candidates": 0}, {"confidence_threshold": 2}, {"wave": {"period": 0}}]
)
def test_bad_values(text, rule):
    assert text.refusal(STORY, future_entropy=rule).param.startswith(f"future_entropy.{next(iter(rule))}")


def test_flags_set_the_defaults_and_thinking_is_off_unless_asked_for(tiny_export):
    with LocalService(tiny_export, "--enable-thinking", "--entropy-alpha", 0.25, "--entropy-candidates", 2) as service:
        [tag] = service.client.tokenize("<think>")
        options = {"future_entropy": {"trace": True}, "logit_bias": {tag: 100}, "max_tokens": 3}
        banned = post(service, **options)
        trace = banned["choices"][0]["logprobs"]["content"][0]["future_entropy"]
        assert (trace["alpha"], len(trace["candidates"])) == (0.25, 2)
        assert banned["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0
        assert (
            post(service, **options, enable_thinking=True)["usage"]["completion_tokens_details"]["reasoning_tokens"]
            == 3
        )
