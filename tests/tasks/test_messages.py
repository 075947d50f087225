"""The Messages API on real models, through Anthropic's SDK."""

import base64
import json
import re

import anthropic
import pydantic
import pytest

from tests.support.api import HttpApi
from tests.support.in_process import LocalService
from tests.support.messages_api import ask, billed, check, sdk_of
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Handler, http_server

CAPITAL = "What is the capital of France?"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets the current weather in a city.", "input_schema": CITY}
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
THINK = {"type": "enabled", "budget_tokens": 6}
USE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Paris"}}],
}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Capital(pydantic.BaseModel):
    city: str


def image(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


def result(content):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}


def assert_counted_as_billed(sdk, messages, **options):
    count = sdk.messages.count_tokens(model="any", messages=messages, **options).input_tokens
    assert count == billed(ask(sdk, messages, max_tokens=1, **options))
    return count


@pytest.fixture
def sdk(text_service):
    yield sdk_of(text_service.http)
    text_service.assert_serving()


@pytest.fixture(scope="module")
def thinker(tiny_export):
    with LocalService(tiny_export) as service:
        yield sdk_of(service.http)


@both_ways
def test_the_answer_is_that_of_chat_completions(sdk, text_service, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CAPITAL}]
    chat = text_service.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0}).json()
    reply = ask(sdk, CAPITAL, stream, system="Be brief.")
    assert "Paris" in reply.content[0].text == chat["choices"][0]["message"]["content"]
    assert (reply.stop_reason, reply.stop_sequence, reply.model) == ("end_turn", None, TEXT_MODEL)
    assert (billed(reply), reply.usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["completion_tokens"],
    )


@both_ways
def test_stop_reasons(sdk, stream):
    stopped = ask(sdk, CAPITAL, stream, stop_sequences=["never", " is"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "The capital of France",
        "stop_sequence",
        " is",
    )
    for limit in (0, 2):
        cut = ask(sdk, CAPITAL, stream, max_tokens=limit)
        assert (cut.stop_reason, cut.usage.output_tokens, len(cut.content)) == ("max_tokens", limit, bool(limit))


@both_ways
def test_a_prefill_is_continued(sdk, stream):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    assert ask(sdk, messages, stream, max_tokens=6).content[0].text.startswith(" 5, 6")


def test_a_changing_billing_line_leaves_the_prefix_cached(sdk):
    def turn(stamp, stream):
        lines = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", f"For an agent: {PROSE[:900]}"
        return ask(sdk, CAPITAL, stream, system=[{"type": "text", "text": line} for line in lines], max_tokens=1)

    first, *later = turn("fa690", False), turn("65abc", False), turn("eb6c6", True)
    assert first.usage.input_tokens > 150
    assert all(reply.usage.input_tokens <= 32 and billed(reply) == billed(first) for reply in later)


@both_ways
def test_the_tool_runner_calls_and_then_answers_as_chat_completions_would(sdk, text_service, stream):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Gets the current weather in a city."""
        asked.append(city)
        return "It is 23 degrees and sunny in Paris."

    options = {"model": "any", "max_tokens": 80, "max_iterations": 3, "extra_body": {"temperature": 0}}
    runner = sdk.beta.messages.tool_runner(**options, tools=[get_weather], messages=[QUESTION], stream=stream)
    # So small a model chooses badly, so its first turn must call and its second must answer.
    runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "tool", "name": "get_weather"}})
    for _ in runner:
        runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "none"}})
    reply = runner.until_done()
    assert (asked, reply.stop_reason) == (["Paris"], "end_turn")
    call = {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": get_weather("Paris")},
    ]
    chat = HttpApi(text_service).ask([QUESTION, *history], max_tokens=80)
    assert (reply.content[0].text, billed(reply)) == (chat.text, chat.prompt_tokens)


@both_ways
def test_tool_choice(sdk, stream):
    tools = [WEATHER, {"name": "files/switch", "input_schema": FLAG, "strict": True}]
    named = ask(sdk, [QUESTION], stream, tools=tools, tool_choice={"type": "tool", "name": "files/switch"})
    assert [(call.name, list(call.input)) for call in named.content] == [("files/switch", ["ok"])]
    forced = ask(sdk, "Hi", stream, tools=tools[1:], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert ([call.type for call in forced.content], forced.stop_reason) == (["tool_use"], "tool_use")
    none = ask(sdk, [QUESTION], stream, tools=tools, tool_choice={"type": "none"}, max_tokens=9)
    assert [block.type for block in none.content] == ["text"]


def test_a_calls_input_streams_in_pieces_and_may_be_cut_short(sdk, text_service):
    request = {"messages": [QUESTION], "tools": [WEATHER], "tool_choice": {"type": "tool", "name": "get_weather"}}
    events = check(text_service.http.post("/v1/messages", json={**request, "temperature": 0, "stream": True}))
    pieces = [event["delta"]["partial_json"] for event in events if event["type"] == "content_block_delta"]
    assert (json.loads("".join(pieces)), len(list(filter(None, pieces))) > 2) == ({"city": "Paris"}, True)
    for stream in (False, True):
        cut = ask(sdk, **request, stream=stream, max_tokens=events[-2]["usage"]["output_tokens"] - 8)
        assert (cut.stop_reason, [block for block in cut.content if block.type == "text"]) == ("max_tokens", [])


def test_the_sdk_parses_a_typed_object(sdk):
    messages = [{"role": "user", "content": CAPITAL}]
    request = {"model": "any", "max_tokens": 60, "messages": messages, "extra_body": {"temperature": 0}}
    for api in (sdk.messages, sdk.beta.messages):
        assert api.parse(**request, output_format=Capital).parsed_output == Capital(city="Paris")
    assert ask(sdk, CAPITAL, True, output_format=Capital).parsed_output == Capital(city="Paris")


def test_a_document_is_read(sdk):
    source = {"type": "text", "media_type": "text/plain", "data": "The code of the door is 4817."}
    content = [{"type": "document", "source": source}, {"type": "text", "text": "What is the code of the door?"}]
    assert "4817" in ask(sdk, [{"role": "user", "content": content}]).content[0].text


def test_a_model_that_cannot_think_answers_with_a_warning(sdk):
    for thinking in ({"type": "enabled", "budget_tokens": 31999}, {"type": "adaptive"}):
        reply = ask(sdk, CAPITAL, thinking=thinking, max_tokens=64000, timeout=60)
        assert ["Paris" in block.text for block in reply.content] == [True]
        assert "think" in reply.vinotap["warnings"][0]


@both_ways
def test_a_thought_ends_at_its_budget_and_returns_in_the_history(thinker, stream):
    options = {"tools": [{"name": "switch", "input_schema": FLAG}], "tool_choice": {"type": "tool", "name": "switch"}}
    shown, hidden = (
        ask(thinker, [QUESTION], stream, thinking={**THINK, "display": display}, max_tokens=120, **options)
        for display in ("summarized", "omitted")
    )
    assert (
        [block.type for block in shown.content] == [block.type for block in hidden.content] == ["thinking", "tool_use"]
    )
    assert (bool(shown.content[0].thinking), hidden.content[0].thinking) == (True, "")
    assert shown.usage.output_tokens_details.thinking_tokens == 6 + 2  # with a newline and the closing tag
    counts = [
        assert_counted_as_billed(
            thinker, [QUESTION, {"role": "assistant", "content": content}, result("Done")], **options
        )
        for content in (shown.content, hidden.content, shown.content[1:])
    ]
    assert counts[0] == counts[1] > counts[2]


COUNTED = {
    "plain": ([QUESTION], {}),
    "system": ([QUESTION], {"system": "Be brief."}),
    "thinking": ([QUESTION], {"thinking": THINK}),
    "tools": ([QUESTION, USE, result("Sunny")], {"tools": [WEATHER]}),
    "none": ([QUESTION, USE, result("Sunny")], {"tools": [WEATHER], "tool_choice": {"type": "none"}}),
    "any": ([QUESTION], {"tools": [WEATHER], "tool_choice": {"type": "any"}, "thinking": THINK}),
    "format": ([QUESTION], {"output_config": {"format": {"type": "json_schema", "schema": FLAG}}}),
    "format-and-tools": (
        [QUESTION],
        {"output_config": {"format": {"type": "json_schema", "schema": FLAG}}, "tools": [WEATHER]},
    ),
    "prefill": ([QUESTION, {"role": "assistant", "content": "It is"}], {}),
}


@pytest.mark.parametrize(("messages", "options"), COUNTED.values(), ids=COUNTED)
def test_count_tokens_equals_what_is_billed(sdk, thinker, messages, options):
    for client in (sdk, thinker):
        assert_counted_as_billed(client, messages, **options)


def test_count_tokens_includes_the_tag_that_opens_a_thought_before_a_format(thinker):
    format_ = {"type": "json_schema", "schema": FLAG}
    assert_counted_as_billed(thinker, [QUESTION], output_config={"format": format_, "effort": "low"})


@both_ways
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_know(cramped_service, stream):
    sdk, context = sdk_of(cramped_service.http), cramped_service.client.status().model.context_length
    for words in (context, 100 * context):
        with pytest.raises(anthropic.BadRequestError) as caught:
            ask(sdk, " word" * words, stream)
        sizes = re.match(
            r"prompt is too long[^0-9]*(\d+) tokens > (\d+) maximum", caught.value.body["error"]["message"]
        )
        assert int(sizes[1]) > int(sizes[2]) == context - 1


def test_a_reply_that_fills_the_context_says_so(cramped_service):
    sdk, context = sdk_of(cramped_service.http), cramped_service.client.status().model.context_length
    room = context - billed(ask(sdk, "Write a story.", max_tokens=0))
    reply = ask(
        sdk, "Write a story." + " word" * (room - 3), output_config={"format": {"type": "json_schema", "schema": FLAG}}
    )
    assert (reply.stop_reason, billed(reply) + reply.usage.output_tokens) == ("model_context_window_exceeded", context)


@both_ways
def test_a_refusal_names_the_callers_own_field(sdk, stream):
    broken = {"type": "object", "properties": {"a": {"$ref": "#/absent"}}}
    for messages, options, field in [
        ([QUESTION, USE, result([image(b"x")])], {"system": "Be brief."}, "messages[2].content[0].content[0]"),
        ([QUESTION], {"tools": [{**WEATHER, "defer_loading": True}, {"name": "two words"}]}, "tools[1].name"),
        (
            [QUESTION],
            {"output_config": {"format": {"type": "json_schema", "schema": broken}}},
            "output_config.format",
        ),
        ([QUESTION], {"thinking": {**THINK, "budget_tokens": -5}}, "thinking.budget_tokens"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=re.escape(field)):
            ask(sdk, messages, stream, **options)


def test_images_are_seen_as_data_by_url_and_in_a_tool_result(vision_service):
    class Pictures(Handler):
        def do_GET(self):
            self.reply(200, number_png(482))

    sdk, question = sdk_of(vision_service.http), {"type": "text", "text": NUMBER_QUESTION}
    with http_server(Pictures) as server:
        linked = {"type": "image", "source": {"type": "url", "url": f"http://127.0.0.1:{server.server_port}/a"}}
        for number, messages in {
            "731": [{"role": "user", "content": [image(number_png(731)), question]}],
            "482": [{"role": "user", "content": [linked, question]}],
            "965": [QUESTION, USE, result([image(number_png(965))]), {"role": "user", "content": [question]}],
        }.items():
            reply = ask(sdk, messages, max_tokens=16)
            assert number in reply.content[0].text
            assert sdk.messages.count_tokens(model="any", messages=messages).input_tokens == billed(reply)
