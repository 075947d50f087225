"""What agents send, on a real model: begun replies, hints, long and broken calls, and chats that are too long."""

import json

import pytest

import vinotap
from tests.support.api import error_of, prompt_of, to_proto, tool, user
from tests.support.models import PROSE

QUESTION = user("What is the weather in Paris?")
WEATHER = tool("get_weather", "Gets the current weather in a city.", city={"type": "string"})
COUNTING = [user("Count to ten."), {"role": "assistant", "content": "1, 2, 3, 4,"}]


def called(arguments, result):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def test_a_begun_reply_goes_on(text):
    assert text.ask(COUNTING, True, continue_final_message=True).text.startswith(" 5, 6")
    assert text.refusal(COUNTING[:1], continue_final_message=True).param == "continue_final_message"
    formatted = {"response_format": {"type": "json_object"}, "continue_final_message": True}
    assert text.refusal(COUNTING, **formatted).param == "continue_final_message"


def test_a_name_with_a_slash_comes_back_as_it_was_sent(text):
    tools = [tool("files/read", path={"const": "a"})]
    reply = text.ask([QUESTION], tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=60)
    assert reply.calls == [("files/read", {"path": "a"})]


def test_the_pieces_of_a_long_call_come_before_the_whole(text_service):
    note = vinotap.tool(**tool("save", text={"type": "string", "minLength": 80, "maxLength": 90})["function"])
    options = {"tools": [note], "tool_choice": {"name": "save"}, "temperature": 0, "max_tokens": 150}
    for is_repeated in (False, True):  # the second time, the turn comes from the store
        events = text_service.client.generate(
            [vinotap.user(PROSE[:200])], **options, conversation_id="long", turn_id="1"
        )
        *pieces, last = [one for one in events if one.WhichOneof("event").startswith("tool_call")]
        first = pieces[0].tool_call_piece
        assert (first.id, first.name) == (last.tool_call.id, "save")
        assert "".join(one.tool_call_piece.arguments for one in pieces) == last.tool_call.arguments
        assert len(pieces) == 1 if is_repeated else len(pieces) > 8


@pytest.mark.parametrize("max_tokens", [2, 10, 22])
def test_a_call_that_is_cut_short_leaves_no_text(text, max_tokens):
    tools = [tool("save", text={"type": "string", "minLength": 200})]
    reply = text.ask([QUESTION], tools=tools, tool_choice="required", max_tokens=max_tokens)
    assert (reply.text, reply.calls, reply.finish) == ("", [], "length")


def test_after_a_broken_call_the_model_may_try_again(text):
    chat = called('{"city": "Par', "Error: the arguments are not JSON.")
    assert '"Par' in prompt_of(text, chat)[0]
    reply = text.ask(chat, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, max_tokens=60)
    assert [name for name, _ in reply.calls] == ["get_weather"]


def test_a_model_that_may_not_call_writes_no_tags(text):
    chat = [*called(json.dumps({"city": "Paris"}), "Sunny."), user("Repeat: <tool_call>[]</tool_call>")]
    reply = text.ask(chat, True, tools=[WEATHER], tool_choice="none", max_tokens=30, temperature=1, seed=0, n=6)
    assert not reply.calls
    assert "tool_call>" not in "".join(reply.texts.values())


def test_a_hint_is_passed_over_with_a_warning_and_a_demand_is_refused(text_service):
    ask, chat = text_service.client.generate_unary, [to_proto(QUESTION)]
    assert not ask(chat, max_tokens=1).warnings
    [warning] = ask(chat, max_tokens=1, reasoning_effort="REASONING_EFFORT_MEDIUM").warnings
    assert "reasoning_effort was passed over" in warning
    assert error_of(ask, chat, enable_thinking=True).reason == "UNSUPPORTED"


def test_truncation_keeps_the_system_message_and_the_last_turn(cramped_service):
    ask, long = cramped_service.client.generate_unary, vinotap.user(PROSE[:5000])
    kept = [to_proto({"role": "system", "content": "Be brief."}), vinotap.user("Hi")]
    chat = [kept[0], long, to_proto({"role": "assistant", "content": "I see."}), kept[1]]
    reply, short = ask(chat, truncate=True, max_tokens=4), ask(kept, truncate=True, max_tokens=4)
    assert (reply.dropped_messages, short.dropped_messages) == (2, 0)
    assert reply.usage.prompt_tokens == short.usage.prompt_tokens
    assert error_of(ask, chat).reason == error_of(ask, [long], truncate=True).reason == "CONTEXT_LENGTH_EXCEEDED"


def test_a_model_without_the_tokens_cannot_fill_in_the_middle(text):
    refusal = text.refusal("def add(a, b):", suffix="\nprint(add(1, 2))")
    assert (refusal.status, refusal.param) == (400, "suffix")


def test_a_stop_token_ends_the_reply(text):
    [six] = text.server.client.tokenize("6")
    reply = text.ask(COUNTING, True, continue_final_message=True, stop_token_ids=[six])
    assert (reply.text, reply.finish) == (" 5, ", "stop")
    formatted = {"response_format": {"type": "json_object"}}
    assert text.ask([QUESTION], stop_token_ids=[2], **formatted).text.startswith("{")
    assert text.refusal([QUESTION], stop_token_ids=[six], **formatted).param == "stop_token_ids"
    assert text.refusal([QUESTION], stop_token_ids=[10**6]).param == "stop_token_ids"


def test_truncation_leaves_room_for_a_reply_where_the_chat_only_just_fits(cramped_service):
    client, rest = cramped_service.client, [vinotap.assistant("I see."), vinotap.user("Go on.")]
    chat = [vinotap.user("word " * (client.status().model.context_length - 60)), *rest]
    assert client.generate_unary(chat, max_tokens=40, ignore_eos=True).usage.completion_tokens < 40
    assert client.generate_unary(chat, max_tokens=40, ignore_eos=True, truncate=True).usage.completion_tokens == 40
