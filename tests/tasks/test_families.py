"""Tools and thinking in each family. The weights are random, so grammars and budgets make the models use them."""

import json
import re

import pytest

import vinotap
from tests.support import templates
from tests.support.api import HttpApi, json_schema, tool, user
from tests.support.in_process import LocalService

HI = [user("Hi")]
BUDGETS = ("--reasoning-budgets", "4,8,16")
SWITCH = tool("set-switch", on={"type": "boolean"}, room={"enum": ['the "hall"', "attic"]})
CLOCK = tool("clock")
FLAG = json_schema(
    {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False, "type": "object"}
)


@pytest.fixture(scope="module", params=["qwen3", "gemma4", "lfm2", pytest.param("llava", marks=pytest.mark.slow)])
def family(request, tiny):
    with LocalService(tiny(request.param).export, *BUDGETS) as service:
        service.family = request.param
        yield service


@pytest.fixture
def api(api_class, family):
    yield api_class(family)
    family.assert_serving()


@pytest.mark.parametrize("stream", [False, True])
def test_a_named_tool_is_enforced(api, stream):
    choice = {"type": "function", "function": {"name": "set-switch"}}
    reply = api.ask(HI, stream, tools=[CLOCK, SWITCH], tool_choice=choice, max_tokens=99, temperature=1)
    [(name, arguments)] = reply.calls
    assert (name, list(arguments), reply.text, reply.finish) == ("set-switch", ["on", "room"], "", "tool_calls")


def test_required_calls_may_be_several_unless_that_is_turned_off(api):
    options = {
        "tools": [CLOCK, SWITCH],
        "tool_choice": "required",
        "max_tokens": 150,
        "temperature": 2,
        "seed": 1,
        "n": 8,
    }
    assert len(api.ask(HI, True, **options).calls) > 8
    single = api.ask(HI, True, **options, parallel_tool_calls=False)
    assert {name for name, _ in single.calls} == {"clock", "set-switch"}
    assert (len(single.calls), set(single.finishes.values())) == (8, {"tool_calls"})


def test_a_thought_is_closed_at_its_budget_and_the_format_applies_after_it(api):
    if api.server.family in ("lfm2", "llava"):
        assert api.refusal(HI, enable_thinking=True).code == "unsupported"
        assert api.ask(HI, reasoning_effort="low").reasoning_tokens == 0
        return
    for effort, budget in (("low", 4), ("high", 16)):
        whole, streamed = (
            api.ask(HI, s, reasoning_effort=effort, response_format=FLAG, max_tokens=60, n=2) for s in (False, True)
        )
        assert whole.thoughts == streamed.thoughts
        assert whole.thoughts[0]
        assert all(json.loads(text).keys() == {"ok"} for text in whole.texts.values())
        assert whole.reasoning_tokens == 2 * (budget + 2)  # with a newline and the closing tag
    called = api.ask(
        HI, reasoning_effort="low", tools=[CLOCK], tool_choice="required", parallel_tool_calls=False, max_tokens=60
    )
    assert (called.calls, bool(called.thoughts[0])) == ([("clock", {})], True)
    cut = api.ask(HI, enable_thinking=True, response_format=FLAG, max_tokens=30)
    assert (cut.text, cut.finish, cut.reasoning_tokens) == ("", "length", 30)


def test_a_thought_that_nobody_asked_for_is_closed_at_once(tiny_export):
    with LocalService(tiny_export) as service:
        api, [opening] = HttpApi(service), service.client.tokenize("<think>")
        reply = api.ask(HI, logit_bias={opening: 100}, max_tokens=4)
        assert (reply.thoughts[0], reply.text, reply.reasoning_tokens) == ("", "", 3)
        prompts = [
            service.client.detokenize(service.client.tokenize([vinotap.user("Hi")], **options))
            for options in (
                {},
                {"enable_thinking": True},
                {"chat_template_kwargs": {"enable_thinking": True, "greeting": 3}},
            )
        ]
    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == ["<think>\n\n</think>\n\n", "", "3"]


def test_the_flags_for_a_template_thinking_and_inline_thoughts(tiny_export, tmp_path):
    (tmp_path / "template.jinja").write_text(templates.ALWAYS_THINKING, "utf-8-sig")
    flags = ["--chat-template", tmp_path / "template.jinja", "--enable-thinking", "--reasoning-format", "inline"]
    with LocalService(tiny_export, *flags, *BUDGETS) as service:
        api = HttpApi(service)
        assert re.fullmatch(r"<think>.+</think>", api.ask(HI, True).text, re.DOTALL)
        assert re.fullmatch(r"<think>.+</think>.+", api.ask(HI, reasoning_effort="low").text, re.DOTALL)
        for off in (
            {"enable_thinking": False},
            {"reasoning_effort": "minimal"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            assert "think>" not in api.ask(HI, **off).text


def test_the_digest_follows_the_template(tiny_export, tmp_path):
    (tmp_path / "template.jinja").write_text(templates.ALWAYS_THINKING)
    digests = []
    for flags in ([], [], ["--chat-template", tmp_path / "template.jinja"]):
        with LocalService(tiny_export, *flags) as service:
            digests.append(service.client.models()[0].digest)
    assert digests[0] == digests[1] != digests[2]
