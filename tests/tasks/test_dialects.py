"""Other servers' spellings and Ollama's habits, from HTTP to a real model."""

import json

import pytest

from tests.support.models import PROSE

CHAT, GREEDY = "/v1/chat/completions", {"temperature": 0, "num_predict": 12}
COUNTING = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]


def ollama(service, route, **body):
    return service.http.post(f"/api/{route}", json={"stream": False, "options": GREEDY, **body}).json()


def test_each_way_to_continue_a_reply_goes_on_from_its_end(text_service):
    def answer(**body):
        reply = text_service.http.post(CHAT, json={"messages": COUNTING, "temperature": 0, "max_tokens": 12, **body})
        return reply.json()["choices"][0]["message"]["content"]

    assert (rest := answer(continue_final_message=True)).startswith(" 5, 6")
    assert rest == answer(add_generation_prompt=False) != answer()
    assert rest == answer(messages=[COUNTING[0], {**COUNTING[1], "prefix": True}])
    assert rest == ollama(text_service, "chat", messages=COUNTING)["message"]["content"]


def test_the_streamed_pieces_of_a_call_join_to_the_unstreamed_call(text_service):
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    body = {
        "messages": [{"role": "user", "content": "Save this note: buy milk, eggs and bread."}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("a", "save")],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "a"}]},
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 80,
    }
    [whole] = text_service.http.post(CHAT, json=body).json()["choices"][0]["message"]["tool_calls"]
    chunks = map(json.loads, text_service.http.post(CHAT, json=body | {"stream": True}).text.split("data: ")[1:-1])
    first, *rest = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert first["function"]["name"] == whole["function"]["name"] == "a"
    assert {(*one, *one["function"]) for one in rest} == {("index", "function", "arguments")}
    assert "".join(one["function"]["arguments"] for one in (first, *rest)) == whole["function"]["arguments"]


def test_a_level_of_thinking_is_a_hint_in_every_spelling(text_service):
    for fields in ({"reasoning": {"effort": "high"}}, {"thinking": {"type": "enabled", "budget_tokens": 9}}):
        reply = text_service.http.post(CHAT, json={"messages": COUNTING[:1], "max_tokens": 1, **fields}).json()
        assert reply["vinotap"]["warnings"]
    for fields in ({}, {"raw": True}):
        assert ollama(text_service, "generate", prompt="Hi", think="high", **fields)["vinotap"]["warnings"]


def test_a_long_chat_loses_its_oldest_messages(cramped_service):
    long, short = ({"role": "user", "content": text} for text in (PROSE[:5000], "Count to ten."))
    system, reply = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "I see."}
    cut = ollama(cramped_service, "chat", messages=[system, long, reply, short])
    control = ollama(cramped_service, "chat", messages=[system, short])
    assert (cut["vinotap"]["dropped_messages"], "dropped_messages" in control["vinotap"]) == (2, False)
    assert (cut["message"], cut["prompt_eval_count"]) == (control["message"], control["prompt_eval_count"])
    for body in ({"messages": [long, reply, short], "truncate": False}, {"messages": [long]}):
        assert "maximum context length" in ollama(cramped_service, "chat", **body)["error"]


def test_a_context_is_the_chat_so_far_without_what_was_dropped(cramped_service):
    def generate(prompt, **fields):
        return ollama(cramped_service, "generate", prompt=prompt, system="Be brief.", **fields)

    first = generate("My name is Ann.")
    said = zip(
        ("system", "user", "assistant", "user"),
        ("Be brief.", "My name is Ann.", first["response"], "Who?"),
        strict=True,
    )
    chat = ollama(cramped_service, "chat", messages=[{"role": role, "content": text} for role, text in said])
    second = generate("Who?", context=first["context"])
    assert (second["response"], second["prompt_eval_count"]) == (chat["message"]["content"], chat["prompt_eval_count"])
    crowded = generate(PROSE[:2000], context=generate(PROSE[2000:4000])["context"])
    assert (crowded["vinotap"]["dropped_messages"], crowded["context"]) == (2, generate(PROSE[:2000])["context"])


@pytest.mark.parametrize(("window", "repeats"), [(0, True), (1, True), (64, False), (-1, False)])
def test_repeat_last_n_bounds_the_penalty(text_service, window, repeats):
    options = {**GREEDY, "num_predict": 3, "repeat_penalty": 100, "repeat_last_n": window}
    reply = ollama(text_service, "generate", prompt=" red green blue" * 6, raw=True, options=options)
    assert (reply["response"] == " red green blue") == repeats


@pytest.mark.parametrize(
    ("fields", "in_last"),
    [({"continue_final_message": True}, {}), ({}, {"prefix": True}), ({}, {"status": "in_progress"})],
)
def test_a_continued_response_is_one_message_in_its_chain(text_service, fields, in_last):
    def respond(**body):
        return text_service.http.post("/v1/responses", json={"temperature": 0, "max_output_tokens": 6, **body}).json()

    first, more = respond(input=[COUNTING[0], COUNTING[1] | in_last], **fields), {"role": "user", "content": "More."}
    rest = first["output"][0]["content"][0]["text"]
    assert rest.startswith(" 5, 6")
    joined = respond(input=[COUNTING[0], {"role": "assistant", "content": COUNTING[1]["content"] + rest}, more])
    assert (
        respond(input=[more], previous_response_id=first["id"])["usage"]["input_tokens"]
        == joined["usage"]["input_tokens"]
    )


@pytest.mark.parametrize("fields", [{"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}])
def test_a_demand_to_think_is_never_dropped_in_silence(text_service, fields):
    for route, key in ((CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")):
        refusal = text_service.http.post(route, json={key: COUNTING[:1], **fields})
        assert (refusal.status_code, "no thinking" in refusal.text) == (400, True)
    assert ollama(text_service, "chat", messages=COUNTING[:1], **fields)["vinotap"]["warnings"]


def test_ollamas_errors_name_its_own_fields(text_service):
    assert ollama(text_service, "chat", messages=COUNTING, options={"repeat_last_n": -2})["error"].startswith(
        "repeat_last_n"
    )
    assert "enable_thinking" not in ollama(text_service, "chat", messages=COUNTING, think=True)["error"]
    assert ollama(text_service, "chat", messages=COUNTING, format="yaml")["error"].startswith("format must")


def test_ollama_begins_a_new_answer_if_told_to(text_service):
    anew = ollama(text_service, "chat", messages=COUNTING, continue_final_message=False)
    assert anew["prompt_eval_count"] > ollama(text_service, "chat", messages=COUNTING)["prompt_eval_count"]


def test_a_refused_format_is_named_as_the_caller_sent_it(text_service):
    schema = {"type": "string", "pattern": "(?!a)b"}
    assert "for format cannot" in ollama(text_service, "chat", messages=COUNTING[:1], format=schema)["error"]
    body = {"messages": COUNTING[:1], "response_format": {"type": "json_schema", "schema": schema}}
    assert "for response_format cannot" in text_service.http.post(CHAT, json=body).json()["error"]["message"]
