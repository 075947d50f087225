"""What other servers' clients send: each field reaches the service, is refused, or gets a warning."""

import json

import anthropic
import openai
import pytest
from websockets.sync.client import connect

from tests.client.standins import StandIn
from tests.gateway.running import Rig
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import IMAGE_DETAIL_HIGH, ToolCall
from vinotap_gateway.dialects.openai.requests import ChatBody

CHAT, HI = "/v1/chat/completions", {"role": "user", "content": "Hi"}
BEGUN = {"role": "assistant", "content": "The primes are 2,"}
SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}, "required": ["schema"]}
WRAPPED = {"name": "a", "strict": True, "schema": SCHEMA}
ROUTES = {
    CHAT: {"messages": [HI]},
    "/v1/completions": {"prompt": "Hi"},
    "/api/chat": {"messages": [HI]},
    "/api/generate": {"prompt": "Hi"},
    "/chat": {"message": "Hi"},
}


@pytest.fixture(scope="module")
def gateway():
    with Rig() as rig:
        yield rig.serve("a", "/models/b/"), rig.gateway()


@pytest.fixture
def http(gateway):
    return gateway[1]


@pytest.fixture
def send(gateway):
    """Gives the request that the service got, and the reply."""

    def send(path=CHAT, **fields):
        response = gateway[1].post(path, json=ROUTES[path] | fields)
        assert response.status_code == 200, response.text
        return gateway[0].seen("Generate")[-1][0], response

    return send


def function(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": WRAPPED}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": SCHEMA}},
        {"response_format": {"type": "json", "value": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": True, **SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "parameters": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}, "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WRAPPED}}},
        {"response_format": {"type": "json_schema", **WRAPPED}},
        {"response_format": {**SCHEMA, "type": "json_object"}},
        {"response_format": {"json_schema": WRAPPED}},
        {"response_format": {"type": "json_object"}, "guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA},
        {"schema": SCHEMA},
        {"response_schema": SCHEMA, "guided_json_object": True},
        {"text": {"type": "json_schema", **WRAPPED}},
        {"output_config": {"schema": SCHEMA}},
        {"json_schema": WRAPPED, "format": SCHEMA},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}},
        {"text": {"format": {"type": "json_schema", **WRAPPED}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"format": SCHEMA, "options": {"format": SCHEMA}, "grammar": "", "bad_words": []},
    ],
)
def test_a_schema_is_enforced_however_it_is_spelled(send, fields):
    for path in ROUTES:
        assert json.loads(send(path, **fields)[0].output_format.json_schema) == SCHEMA, path


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"format": "json"}, {"json_object": True}),
        ({"text": {"format": {"type": "json_object"}}}, {"json_object": True}),
        ({"response_format": {"type": "json_object", "schema": {}}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"json_schema": '{"type": "object"}'},
        ),
        ({"regex": "a+"}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choice": {"values": ["a"]}}),
        ({"response_format": {"type": "text"}, "format": "", "text": "unrelated"}, {}),
    ],
)
def test_the_other_formats(send, fields, expected):
    assert send(**fields)[0].output_format == pb.OutputFormat(**expected)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"guided_grammar": 'root ::= "a"'}, "guided_grammar"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs.json_schema"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"grammar": "a"}}, "grammar"),
        ({"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"shape": SCHEMA}}}, "shape"),
        ({"response_format": {"json_schema": {**WRAPPED, "required": ["b"]}}}, "beside its schema"),
        ({"response_format": {"json_schema": WRAPPED, "schema": {"type": "array"}}}, "more than one schema"),
        ({"json_schema": SCHEMA, "regex": "a"}, "more than one output format"),
        ({"extra_body": {"guided_json": SCHEMA}}, "extra_body.guided_json"),
        ({"options": {"format": "json"}}, "options.format"),
    ],
)
def test_a_constraint_that_is_not_enforced_is_refused(http, fields, words):
    for path, body in ROUTES.items():
        response = http.post(path, json=body | fields)
        assert (response.status_code, words in response.text) == (400, True), path


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": [HI, BEGUN]}, {"continue_final_message": False}),
        ({"messages": [HI, BEGUN], "continue_final_message": True}, {"continue_final_message": True}),
        ({"messages": [HI, BEGUN], "add_generation_prompt": False}, {"continue_final_message": True}),
        ({"messages": [HI, {**BEGUN, "prefix": True}]}, {"continue_final_message": True}),
        ({"messages": [HI, {**BEGUN, "prefix": True}, HI]}, {"continue_final_message": False}),
        ({"n_predict": 5, "repeat_penalty": 2, "repeat_last_n": -1}, {"max_tokens": 5, "repetition_window": -1}),
        ({"max_tokens": 3, "n_predict": 5, "stop_sequences": ["a"]}, {"max_tokens": 3, "stop": ["a"]}),
        ({"n_predict": -1, "min_tokens": 9, "ignore_eos": True}, {"max_tokens": 0, "ignore_eos": True}),
        ({"thinking_token_budget": 9}, {"thinking_budget": 9}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": pb.REASONING_EFFORT_HIGH}),
        ({"think": False}, {"reasoning_effort": pb.REASONING_EFFORT_NONE}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"reasoning_effort": pb.REASONING_EFFORT_MEDIUM, "thinking_budget": 9, "enable_thinking": False},
        ),
        ({"stop_token_ids": [5]}, {"stop_token_ids": [5]}),
        ({"thinking_budget": -1}, {"thinking_budget": 0}),
        ({"tool_choice": "any"}, {"tool_choice": pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED)}),
        ({"tool_choice": {"type": "function", "name": "f"}}, {"tool_choice": pb.ToolChoice(name="f")}),
    ],
)
def test_an_option_reaches_the_service_under_any_of_its_names(send, fields, expected):
    request, response = send(**fields)
    assert {name: getattr(request, name) for name in expected} == expected
    assert "warnings" not in response.json()["vinotap"]


@pytest.mark.parametrize(
    "fields",
    [
        {"add_generation_prompt": False},
        {"add_generation_prompt": True, "continue_final_message": True},
        {"min_tokens": 5},
        {"chat_template": "{{ messages }}"},
        {"tool_choice": "sometimes"},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("absent")]}}},
        {"tool_choice": {"type": "allowed_tools"}},
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_by_name(http, fields):
    response = http.post(CHAT, json={"messages": [HI], **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"verbosity": "low"}, "verbosity"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"store": True}, "store"),
        ({"format": "markdown"}, "format"),
        ({"truncate": 1000}, "truncate"),
        ({"include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ({"mirostat": 2}, "mirostat"),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, "reasoning.summary"),
        ({"reasoning": {"effort": "default"}}, "not understood"),
    ],
)
def test_a_hint_gets_a_warning_in_its_own_reply_only(send, fields, word):
    [warning] = send(**fields)[1].json()["vinotap"]["warnings"]
    assert word in warning
    *_, last, _done = send(**fields, stream=True)[1].text.split("data: ")
    assert json.loads(last)["vinotap"]["warnings"] == [warning]
    assert "warnings" not in send(verbosity="medium", store=False)[1].json()["vinotap"]


def test_original_detail_is_high_and_warns_once_even_in_a_body_that_a_thread_parses(send):
    image = {"type": "image_url", "image_url": {"url": "data:," + "A" * 100_000, "detail": "original"}}
    request, response = send(messages=[{"role": "user", "content": [image, image]}])
    assert [part.image.detail for part in request.messages[0].content] == [IMAGE_DETAIL_HIGH] * 2
    assert ["original" in one for one in response.json()["vinotap"]["warnings"]] == [True]


def test_only_the_allowed_tools_are_offered():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function("c"), function("a")]}}
    request = ChatBody(messages=[], tools=list(map(function, "abc")), tool_choice=choice).to_proto()
    assert ([tool.name for tool in request.tools], request.tool_choice.mode) == (["a", "c"], pb.TOOL_MODE_REQUIRED)


def test_the_history_may_have_reasoning_and_arguments_as_an_object(send):
    call = {"id": "1", "function": {"name": "f", "arguments": {"city": "Zürich"}}}
    message = send(messages=[HI, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}])[0].messages[1]
    assert (message.reasoning, message.tool_calls[0].arguments) == ("Hm.", '{"city": "Zürich"}')


def test_a_suffix_reaches_the_service(send, gateway):
    assert send("/v1/completions", suffix="end")[0].suffix == "end"
    with connect(f"ws://127.0.0.1:{gateway[1].base_url.port}//ws/autocomplete", proxy=None) as socket:
        socket.send(json.dumps({"context": "a", "suffix": "end"}))
        assert json.loads(socket.recv(10)) == {"suggestion": "a"}
    assert gateway[0].seen("Autocomplete")[-1][0].suffix == "end"


@pytest.mark.parametrize("in_pieces", [True, False], ids=["pieces", "an older service"])
def test_each_call_is_streamed_once(rig, monkeypatch, in_pieces):
    def generate(self, request, context):
        yield pb.GenerateResponse(accepted=pb.Accepted(id="1", model="a", choices=2))
        for index, name in enumerate("fg"):
            pieces = [{"id": f"id-{name}", "name": name}, {"arguments": '{"a":'}, {"arguments": f"{index}}}"}]
            whole = ToolCall(id=f"id-{name}", name=name, arguments=f'{{"a":{index}}}')
            for event in [{"tool_call_piece": {"index": index, **one}} for one in pieces * in_pieces] + [
                {"tool_call": whole}
            ]:
                yield from (pb.GenerateResponse(choice=choice, **event) for choice in (0, 1))
        yield from (pb.GenerateResponse(choice=choice, finish_reason=pb.FINISH_REASON_TOOL_CALLS) for choice in (0, 1))
        yield pb.GenerateResponse(done=pb.Summary())

    monkeypatch.setattr(StandIn, "Generate", generate)
    rig.serve("a")
    sdk = openai.OpenAI(base_url=f"{rig.gateway().base_url}/v1", api_key="unused")
    with sdk.chat.completions.stream(model="a", messages=[HI], n=2) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choices = stream.get_final_completion().choices
    assert len(deltas) == (12 if in_pieces else 4)
    calls = [[(c.id, c.type, c.function.name, c.function.arguments) for c in one.message.tool_calls] for one in choices]
    assert calls == [[("id-f", "function", "f", '{"a":0}'), ("id-g", "function", "g", '{"a":1}')]] * 2


def url(http, path):
    return http.base_url.copy_with(raw_path=path.encode())


def test_stray_slashes_are_forgiven_but_stay_in_a_models_name(http):
    for path in ("/v1//chat/completions", "//v1/chat/completions/", "/api//chat/"):
        assert http.post(url(http, path), json={"messages": [HI]}).status_code == 200
    assert http.get("/v1/models/").json() == http.get("/v1/models").json()
    assert http.get("/v1//models//models/b/").json()["id"] == "/models/b/"


def test_a_wrong_path_is_shown_in_its_dialects_shape(http):
    wrong = http.post("/v1/v1/chat/completions?key=secret")
    assert (wrong.status_code, wrong.json()["error"]["code"]) == (404, "not_found")
    assert "POST /v1/v1/chat/completions." in wrong.json()["error"]["message"]
    assert "secret" not in wrong.text
    wrong = http.get("/api/chat")
    assert (wrong.status_code, wrong.headers["allow"], "GET /api/chat" in wrong.json()["error"]) == (405, "POST", True)
    message = http.get("/api/<b>%0A%1B" + "a" * 5000).json()["error"]
    assert ("/api/%3Cb%3E%0A%1Baaa" in message, len(message) < 300) == (True, True)


def test_no_spelling_of_a_path_gets_around_the_key(rig):
    service, http = rig.serve("a"), rig.gateway(keys=["ann"])
    for path in ("//v1/models", "/v1/models/", "/health//v1/models", "//stats", "/%2Fstats"):
        assert http.get(url(http, path)).status_code == 401, path
    for path in ("/ui/%2E%2E/v1/models", "/ui//%2E%2E//stats", "/ui/%2E%2E%2Fstats/"):
        assert http.get(url(http, path)).status_code == 404, path
    assert service.calls == []


def test_the_anthropic_sdk_lists_the_models(rig):
    rig.serve("a")
    base_url = str(rig.gateway(keys=["ann"]).base_url)
    models = anthropic.Anthropic(base_url=base_url, api_key="ann", _strict_response_validation=True).models
    assert [(one.id, one.max_input_tokens) for one in models.list()] == [("a", 512), ("a:entropy", 512)]
    assert models.retrieve("a").display_name == "a"
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=base_url, api_key="bob").models.list()
