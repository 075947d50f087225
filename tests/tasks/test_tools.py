"""Tools that cannot be offered to a model."""

import pytest

from tests.support.api import tool

WEATHER = tool("get_weather", "Gets the current weather in a city.", city={"type": "string"})
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [tool("two words")]}, "tools[0].name"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"chat_template_kwargs": {"enable_thinking": "yes"}}, "chat_template_kwargs"),
    ],
)
def test_bad_tools_are_refused_by_name(text, options, param):
    assert text.refusal([QUESTION], **options).param == param


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(text):
    loose = tool("tag", labels={"type": "array", "unevaluatedItems": False, "maxItems": 0})
    named = {"type": "function", "function": {"name": "tag"}}
    assert text.ask([QUESTION], tools=[loose], tool_choice=named, max_tokens=60).calls == [("tag", {"labels": []})]
    loose["function"]["strict"] = True
    assert "unevaluatedItems" in text.refusal([QUESTION], tools=[loose]).message
