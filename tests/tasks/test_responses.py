"""/v1/responses on real weights, real gRPC and a real store."""

import base64
import json

import pytest

import vinotap
from tests.support.in_process import LocalService
from tests.support.pictures import number_png
from tests.support.responses import create, events_of, input_items, refusal, text_of
from vinotap.v1.response_pb2 import StoredResponse

BRIEF = {"temperature": 0, "max_output_tokens": 12}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rio de Janeiro"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "get_weather", "description": "Gets the weather.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": None}
CALL = {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": '{"city": "Oslo"}'}
FORCED = {"type": "function", "name": "get_weather"}

streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def http(text_service):
    return text_service.http


@pytest.fixture(scope="module")
def thinker(tiny):
    """A random Qwen3, with a store of 1 MiB."""
    with LocalService(tiny("qwen3").export, "--reasoning-budgets", "4,8,16", "--store-mb", 1) as service:
        yield service


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def tokens(response):
    return response["usage"]["input_tokens"]


@streams
def test_it_answers_as_chat_completions_does_and_is_stored_as_it_was_sent(http, stream):
    question = "What is the capital of France?"
    response = create(http, stream, input=question, instructions="Be brief.", temperature=0, metadata={"a": "b"})
    messages = [{"role": "system", "content": "Be brief."}, user(question)]
    chat = http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0}).json()
    assert "Paris" in text_of(response) == chat["choices"][0]["message"]["content"]
    assert (response["status"], response["usage"]["total_tokens"]) == ("completed", chat["usage"]["total_tokens"])
    assert (response["metadata"], response["store"], "warnings" in response["vinotap"]) == ({"a": "b"}, True, False)
    assert http.get(f"/v1/responses/{response['id']}").json() == response


@streams
def test_a_reply_cut_short_is_incomplete_and_has_its_logprobs(http, stream):
    response = create(http, stream, input="Tell a long story.", top_logprobs=2, **BRIEF)
    [message] = response["output"]
    assert (response["status"], message["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    logprobs = message["content"][0]["logprobs"]
    assert "".join(one["token"] for one in logprobs) == text_of(response)
    assert [len(one["top_logprobs"]) for one in logprobs] == [2] * 12


def test_a_chain_gives_the_prompt_of_its_history_without_old_instructions(http):
    first = create(http, input="My name is Ann.", instructions="Answer like a pirate, at length.", **BRIEF)
    for question in "What is my name?", "Spell it.":  # two branches
        chained = create(http, True, input=question, previous_response_id=first["id"], **BRIEF)
        for said in first["output"], [{"type": "item_reference", "id": first["output"][0]["id"]}]:
            resent = create(http, input=[user("My name is Ann."), *said, user(question)], store=False, **BRIEF)
            assert (tokens(chained), text_of(chained)) == (tokens(resent), text_of(resent))
    assert http.get(f"/v1/responses/{resent['id']}").status_code == 404
    assert refusal(http, 404, input=[{"id": resent["output"][0]["id"]}])["param"] == "input"
    assert first["id"] not in http.get("/chat/sessions").text


def test_input_items_come_in_pages_and_a_link_holds_only_its_own(text_service, http):
    first = create(http, input=[user("a") | {"id": "same"}, user("b") | {"id": "same"}], **BRIEF)
    second = create(http, input=[user("c") | {"id": "same"}], previous_response_id=first["id"], **BRIEF)
    page = input_items(http, second, limit=3, order="asc")
    rest = input_items(http, second, order="asc", after=page["last_id"])
    items = page["data"] + rest["data"]
    assert [item["content"][0]["text"] for item in items] == ["a", "b", text_of(first), "c"]
    assert (page["has_more"], rest["has_more"], page["first_id"]) == (True, False, "same")
    assert input_items(http, second)["data"] == items[::-1]
    for query in "after=other", "limit=0", "order=up":
        assert http.get(f"/v1/responses/{second['id']}/input_items?{query}").status_code == 400
    assert json.loads(text_service.client.response(second["id"]).input) == items[3:]
    assert [one.id for one in text_service.client.response_chain(second["id"])] == [first["id"], second["id"]]


def test_a_deleted_response_is_gone_and_its_chain_says_so(http):
    first = create(http, input="a", **BRIEF)
    second = create(http, input="b", previous_response_id=first["id"], **BRIEF)
    assert http.delete(path := f"/v1/responses/{first['id']}").json()["deleted"] is True
    assert [call(path).status_code for call in (http.get, http.delete)] == [404, 404]
    assert http.get(f"/v1/responses/{second['id']}").json() == second
    for response in first, second:
        error = refusal(http, input="c", previous_response_id=response["id"], stream=True)
        assert (error["code"], first["id"] in error["message"]) == ("previous_response_not_found", True)


def test_responses_belong_to_their_tenant(text_service):
    ann, bob = (text_service.client.with_metadata({"x-vinotap-tenant": name}) for name in ("ann", "bob"))
    ann.store_response(response := StoredResponse(id="resp_1", input=b"[]", output=b"[]", details=b"{}"))
    for call in (lambda: bob.response("resp_1")), (lambda: bob.response_chain("resp_1")):
        with pytest.raises(vinotap.VinotapError, match="No response 'resp_1'"):
            call()
    assert (bob.delete_response("resp_1"), ann.response("resp_1")) == (False, response)
    with pytest.raises(vinotap.VinotapError, match=r"response\.id must have"):
        ann.store_response(StoredResponse())


@streams
def test_a_call_and_its_result_make_a_round_trip(http, stream):
    options = {"tools": [CLOCK, WEATHER], "temperature": 0, "max_output_tokens": 40}
    asked = create(http, stream, input="Weather in Oslo?", tool_choice=FORCED, **options)
    [call] = asked["output"]
    assert (call["name"], json.loads(call["arguments"]), asked["status"]) == (
        "get_weather",
        {"city": "Oslo"},
        "completed",
    )
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain."}
    options["max_output_tokens"] = 4
    chained = create(http, stream, input=[result], previous_response_id=asked["id"], **options)
    assert tokens(chained) == tokens(create(http, input=[user("Weather in Oslo?"), call, result], **options))
    assert [item["type"] for item in input_items(http, chained)["data"]] == [result["type"], call["type"], "message"]


def test_arguments_stream_in_pieces_and_a_call_cut_short_is_incomplete(http):
    body = {"input": "Weather in Oslo?", "tools": [WEATHER], "tool_choice": "required", "temperature": 0}
    body["parallel_tool_calls"] = False
    events = events_of(http.post("/v1/responses", json=body | {"stream": True}))
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 1
    length = events[-1]["response"]["usage"]["output_tokens"]
    for stream in False, True:
        cut = create(http, stream, **body, max_output_tokens=length // 2 + 2)
        assert (cut["status"], text_of(cut)) == ("incomplete", "")
        assert all(item["status"] == "incomplete" for item in cut["output"])


def test_allowed_tools_and_namespaces(http):
    tools = [CLOCK, {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [WEATHER]}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [FORCED | {"namespace": "sky"}]}
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "temperature": 0}
    response = create(http, True, input="What time is it?", **options)
    assert [(call["namespace"], call["name"]) for call in response["output"]] == [("sky", "get_weather")]
    assert response["tool_choice"] == choice


def test_a_tool_is_strict_only_if_it_says_so(http):
    tool = {"type": "function", "name": "mail", "parameters": {"properties": {"to": {"pattern": r"^(?!\.).+$"}}}}
    assert create(http, input="Hi", tools=[tool], **BRIEF)["tools"][0]["strict"] is False
    assert refusal(http, input="Hi", tools=[tool | {"strict": True}])["param"].startswith("tools")


@pytest.mark.parametrize(
    "asked",
    [
        {"text": {"format": {"type": "json_schema", "name": "city", "strict": True, "schema": CITY}}},
        {"text": {"format": {"type": "json_object", "schema": CITY}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    ],
)
def test_a_schema_is_enforced_however_it_is_spelled(http, asked):
    response = create(http, input="Hi", **asked)
    assert json.loads(text_of(response))["city"] in CITY["properties"]["city"]["enum"]


def test_truncation_drops_the_oldest_messages_only_if_asked(cramped_service):
    chat = [user("word " * 450), {"role": "assistant", "content": "word " * 450}, user("Hi")]
    error = refusal(cramped_service.http, input=chat, stream=True)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert error["message"].startswith("This model's maximum context length is")
    response = create(cramped_service.http, input=chat, truncation="auto", **BRIEF)
    assert response["vinotap"]["dropped_messages"] == 2


def test_the_limits_count_the_stored_history_too(cramped_service):
    first = create(cramped_service.http, input=[user("a")] * 4, **BRIEF)
    assert "--max-messages" in refusal(cramped_service.http, input="b", previous_response_id=first["id"])["message"]
    big = {"type": "reasoning", "content": "a", "summary": "a" * 400_000}
    stored = create(cramped_service.http, input=[user("a"), big, user("b")], **BRIEF)
    reference = {"id": input_items(cramped_service.http, stored)["data"][1]["id"]}
    assert "--max-request-mb" in refusal(cramped_service.http, 413, input=[reference] * 3)["message"]


def test_pictures_are_seen_in_a_message_in_a_chain_and_in_a_result(vision_service):
    url = "data:image/png;base64," + base64.b64encode(number_png(731, (320, 240))).decode()
    http, picture = vision_service.http, {"type": "input_image", "image_url": url, "detail": "low"}
    question = {"type": "input_text", "text": "What number is written in the image?"}
    first = create(http, input=[user(picture, question)], **BRIEF)
    assert "731" in text_of(first)
    assert input_items(http, first)["data"][0]["content"] == [picture, question]
    assert tokens(create(http, input="Again?", previous_response_id=first["id"], max_output_tokens=1)) > tokens(first)
    results = [{"type": "function_call_output", "call_id": "c1", "output": parts} for parts in ([picture], [])]
    seen, unseen = (create(http, input=[user("Look."), CALL, result], max_output_tokens=1) for result in results)
    assert tokens(seen) - tokens(unseen) >= 64  # one tile


@streams
def test_a_thought_is_an_item_before_the_answer(thinker, stream):
    options = {"reasoning": {"effort": "medium"}, "tools": [WEATHER], "max_output_tokens": 99, "seed": 1}
    response = create(thinker.http, stream, input="Hi", tool_choice=FORCED, **options)
    thought, call = response["output"]
    assert (thought["type"], call["type"]) == ("reasoning", "function_call")
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain."}
    chained = create(thinker.http, input=[result], previous_response_id=response["id"], **options)
    assert tokens(chained) == tokens(create(thinker.http, input=[user("Hi"), thought, call, result], **options))
    assert tokens(chained) > tokens(create(thinker.http, input=[user("Hi"), call, result], **options))


def test_a_full_store_fails_only_the_caller_who_asked_for_it(thinker):
    http, heavy = thinker.http, {"input": "Hi", "max_output_tokens": 2, "metadata": {"a": "a" * 400_000}}
    kept = [create(http, **heavy) for _ in range(3)]
    assert [http.get(f"/v1/responses/{one['id']}").status_code for one in kept] == [404, 200, 200]
    heavy["metadata"]["a"] *= 3
    for stream in False, True:
        response = create(http, stream, **heavy)
        assert response["store"] is False
        assert "--store-mb" in response["vinotap"]["warnings"][0]
    assert refusal(http, 507, **heavy, store=True)["code"] == "store_full"
    *_, error, failed = events_of(http.post("/v1/responses", json=heavy | {"store": True, "stream": True}))
    assert (error["code"], failed["type"]) == ("store_full", "response.failed")
    assert thinker.client.generate_unary([vinotap.user("Hi")], conversation_id="c", max_tokens=2).turn.number == 1


def test_hints_are_passed_over_with_a_warning_each(http):
    hints = {"service_tier": "flex", "include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    hints |= {"reasoning": {"effort": "high", "summary": "auto"}, "prompt_cache_retention": "24h"}
    warnings = create(http, True, input="Hi", **hints, client_metadata={"a": "b"}, **BRIEF)["vinotap"]["warnings"]
    names = "service_tier", "encrypted_content", "verbosity", "effort", "summary", "prompt_cache_retention"
    assert [sum(name in warning for warning in warnings) for name in names] == [1] * len(warnings)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1].type", "web_search is not supported"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0].type", "custom is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search is not supported"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "needs the field name"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [FORCED]}}, "tool_choice", "'get_weather', which is not"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"guided_grammar": "root ::= 'a'"}, "guided_grammar", "not supported"),
        ({"max_tokens": 1}, "max_tokens", "not supported"),
        ({"input": []}, "input", "is empty"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call is not supported"),
        ({"input": [{"role": "user"}]}, "input[0]", "needs the field content"),
        ({"input": [user({"type": "input_video"})]}, "input[0].content[0].type", "input_video is not supported"),
        ({"input": [user({"type": "input_image", "file_id": "f"})]}, "input[0].content[0]", "file_id is not"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "input", "No function_call"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs the field"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "text.format", "text.format"),
        ({"max_output_tokens": -1, "stream": True}, "max_output_tokens", "max_output_tokens must"),
        ({"enable_thinking": True}, "enable_thinking", ""),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(http, body, param, words):
    error = refusal(http, **{"input": "Hi"} | body)
    assert (error["param"], words in error["message"]) == (param, True), error


def test_routes_that_it_lacks_say_so(http):
    for reply in (
        http.post("/v1/responses/compact"),
        http.post("/v1/responses/a/cancel"),
        http.get("/v1/responses/a?stream=true"),
    ):
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported")
