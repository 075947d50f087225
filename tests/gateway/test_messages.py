"""The Messages API without a model: what the service is sent, and what becomes of its events."""

import json
import threading

import anthropic
import grpc
import pytest

import vinotap
from tests.client.standins import StandIn, refuse
from tests.gateway import running
from tests.support.messages_api import ask, check, sdk_of
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import Tool, ToolCall
from vinotap_gateway.dialects.anthropic.requests import MessagesBody

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CALL = ToolCall(id="a", name="read", arguments='{"path": "é"}')
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "é"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def say(role, *content, **more):
    return {"role": role, "content": list(content), **more}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **more}


def sent(*messages, **fields):
    return MessagesBody.model_validate({"messages": list(messages) or [HI], **fields}).to_proto()


def texts(request):
    return [[part.text or part.image.url for part in message.content] for message in request.messages]


class Scripted(StandIn):
    """Streams the given events. A function among them is called with the call's context."""

    def __init__(self, *script):
        super().__init__("m")
        self._script = script

    def Generate(self, request, context):
        yield pb.GenerateResponse(accepted=pb.Accepted(id="1", model="m", choices=1, prompt_tokens=40))
        for step in self._script:
            if callable(step):
                step(context)
            else:
                yield pb.GenerateResponse(**step)
        yield pb.GenerateResponse(
            done=pb.Summary(usage=pb.Usage(prompt_tokens=40, cached_tokens=32, completion_tokens=60))
        )


def scripted(rig, *script):
    rig.serve.append(Scripted(*script))
    return rig.gateway()


def test_a_coding_agents_history_keeps_its_order_and_loses_its_billing_line():
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    image = {"type": "image", "source": {"type": "url", "url": "https://pictures.example/a.png"}}
    request = sent(
        HI,
        say("user", text("Read it.", **cached)),
        say("assistant", {"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("Yes."), USE),
        say("user", text("Go on."), result([text("No such file"), image], is_error=True, **cached)),
        {"role": "system", "content": "9 tokens left"},
        system=[
            text("x-anthropic-billing-header: cc_version=2.1; cch=fa690;"),
            text("Be brief.", **cached),
            text("Ok"),
        ],
        max_tokens=10**12,
    )
    answer = vinotap.assistant("Yes.", tool_calls=[CALL])
    answer.reasoning = "Hm."
    failure = vinotap.tool_result(ToolCall(id="a"), "Error:", "No such file")
    failure.content.add().image.url = image["source"]["url"]
    assert list(request.messages) == [
        vinotap.system("Be brief.\nOk"),
        vinotap.user("Hi", "Read it."),
        answer,
        failure,
        vinotap.user("Go on."),
        vinotap.system("9 tokens left"),
    ]
    assert (request.max_tokens, request.continue_final_message) == (2**31 - 1, False)


def test_only_a_billing_line_that_opens_the_system_prompt_is_dropped():
    line = "x-anthropic-billing-header: cch=1;"
    assert texts(sent(say("user", text(line)), system=f"{line}\nExplain\n{line}")) == [[f"Explain\n{line}"], [line]]


def test_documents_and_search_results_are_text_under_their_titles():
    plain = {"type": "document", "source": {"type": "text", "data": "Rain."}, "title": "Log", "context": "May"}
    nested = {"type": "document", "source": {"type": "content", "content": [text("One"), text("Two")]}}
    found = {"type": "search_result", "source": "wiki", "title": "Sun", "content": [text("Hot.")]}
    assert texts(sent(say("user", result([found]), plain, nested))) == [
        ["Title: Sun", "Source: wiki", "Hot."],
        ["Title: Log", "Context: May", "Rain.", "One", "Two"],
    ]


def test_a_system_message_is_cleared_by_the_next_user_message():
    note = say("system", text("Hurry"), clear_at="next_user_message")
    assert texts(sent(HI, note)) == [["Hi"], ["Hurry"]]
    assert texts(sent(HI, note, say("assistant", text("Yes")), HI)) == [["Hi"], ["Yes"], ["Hi"]]


def test_an_empty_last_message_of_the_assistant_is_no_prefill():
    assert sent(HI, {"role": "assistant", "content": ""}) == sent(HI)


def test_a_deferred_tool_is_offered_once_it_is_referred_to():
    def offered(*messages, **fields):
        tools = [{"name": "search"}, {"name": "read", "defer_loading": True}]
        return [tool.name for tool in sent(*messages, tools=tools, **fields).tools]

    def change(kind, **tool):
        return say("system", {"type": kind, "tool": {"type": "tool_reference", **tool}})

    assert offered() == ["search"]
    assert offered(say("user", result([{"type": "tool_reference", "tool_name": "read"}]))) == ["search", "read"]
    assert offered(tool_choice={"type": "tool", "name": "read"}) == ["search", "read"]
    assert offered(HI, change("tool_addition", name="read"), change("tool_removal", name="search")) == ["read"]
    assert offered(HI, change("tool_addition", type="tool_definition", definition={"name": "new"})) == ["search", "new"]


def test_a_tool_keeps_its_schema_its_examples_and_its_strictness():
    tool = {"type": "custom", "name": "read", "description": "Reads.", "input_schema": SCHEMA, "strict": True}
    request = sent(
        tools=[{**tool, "input_examples": [{"path": "a"}]}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    description = 'Reads.\nExample input: {"path": "a"}'
    assert list(request.tools) == [
        Tool(name="read", description=description, parameters=json.dumps(SCHEMA), strict=True)
    ]
    assert (request.tool_choice.mode, request.parallel_tool_calls) == (pb.TOOL_MODE_REQUIRED, False)


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, "UNSPECIFIED", 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "MEDIUM", 31999),
        ({"thinking": {"type": "adaptive"}}, "MEDIUM", 0),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}, "MAX", 0),
        ({"output_config": {"effort": "low"}}, "LOW", 0),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "NONE", 0),
        (
            {"messages": [HI, say("system", output_config={"effort": "low"})], "output_config": {"effort": "max"}},
            "LOW",
            0,
        ),
    ],
)
def test_thinking_is_never_a_demand(fields, effort, budget):
    request = sent(**fields)
    assert (pb.ReasoningEffort.Name(request.reasoning_effort), request.thinking_budget) == (
        f"REASONING_EFFORT_{effort}",
        budget,
    )
    assert not request.HasField("enable_thinking")


@pytest.mark.parametrize(
    "fields", [{"output_format": FORMAT}, {"output_config": {"format": FORMAT}}, {"guided_json": SCHEMA}]
)
def test_each_name_of_a_format_is_enforced(fields):
    assert json.loads(sent(**fields).output_format.json_schema) == SCHEMA


def test_what_cannot_be_served_is_refused_by_its_name(rig):
    service, http = rig.serve("m"), rig.gateway()
    upload = {"type": "document", "source": {"type": "file", "file_id": "f"}}
    for fields, named in [
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools[0]: this server has no tool of type web_search_20250305",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [{"type": "mcp_toolset", "mcp_server_name": "a"}]}, "mcp_toolset"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"messages": [say("user", upload)]}, "no uploaded files"),
        ({"messages": [say("user", {"type": "image", "source": {"type": "file", "file_id": "f"}})]}, "'file'"),
        ({"messages": [say("assistant", {"type": "server_tool_use"})]}, "server_tool_use"),
        ({"messages": [say("user", USE)]}, "tool_use belongs in a message of the role assistant"),
        ({"messages": [say("assistant", result(""))]}, "tool_result belongs in a message of the role user"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": []}, "messages"),
        ({"tool_choice": {"type": "tool"}}, "name"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"output_config": {"format": FORMAT}, "output_format": {**FORMAT, "schema": {}}}, "more than one"),
    ]:
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            response = http.post(path, json={"messages": [HI], **fields})
            error = check(response)["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error")
            assert named in error["message"]
    assert not service.seen("Generate", "Tokenize")


def test_hints_are_passed_over_with_a_warning(rig):
    service, sdk = rig.serve("m"), sdk_of(rig.gateway())
    document = {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
    reply = sdk.beta.messages.create(
        model="m",
        max_tokens=9,
        messages=[HI, say("assistant", {"type": "redacted_thinking", "data": "x"}, text("Yes")), say("user", document)],
        betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
        metadata={"user_id": "session-7"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "low", "task_budget": {"type": "tokens", "total": 9}},
        mcp_servers=[],
    )
    subjects = ["context_management", "task_budget", "A thought", "citations"]
    assert all(told.startswith(name) for told, name in zip(reply.vinotap["warnings"], subjects, strict=True))
    assert service.seen("Generate")[0][1]["x-vinotap-affinity"] == "session-7"


def test_either_header_carries_the_key(rig):
    service, http = rig.serve("m", key="good"), rig.gateway(keys=["good"])
    for keys in (
        {"api_key": "good"},
        {"api_key": None, "auth_token": "good"},
        {"api_key": "old", "default_headers": {"Authorization": "Bearer good"}},
    ):
        assert ask(sdk_of(http, **keys), "Hi").content[0].text == "m"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as caught:
        ask(sdk_of(http, api_key="bad"), "Hi")
    assert (caught.value.type, len(service.seen("Generate"))) == ("authentication_error", 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("code", "reason", "status", "kind"),
    [
        (grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND", 404, "not_found_error"),
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED", 429, "rate_limit_error"),
        (grpc.StatusCode.UNAVAILABLE, "MODEL_FAILED", 503, "overloaded_error"),
        (grpc.StatusCode.DEADLINE_EXCEEDED, "NO_PROGRESS", 504, "timeout_error"),
        (grpc.StatusCode.INTERNAL, "INTERNAL", 500, "api_error"),
    ],
)
def test_a_refusal_has_its_status_its_type_and_the_requests_id(rig, stream, code, reason, status, kind):
    rig.serve("m")._find = lambda method, request, context: refuse(context, code, reason, "No.")
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(sdk_of(rig.gateway()), "Hi", stream, extra_headers={"x-request-id": "r1"})
    assert (caught.value.status_code, caught.value.type, caught.value.request_id) == (status, kind, "r1")


def test_a_failure_within_a_stream_is_an_error_event(rig):
    http = scripted(rig, {"text": "a"}, lambda context: refuse(context, grpc.StatusCode.INTERNAL, "INTERNAL", "Broke."))
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(sdk_of(http), "Hi", stream=True)
    assert caught.value.body == {"type": "error", "error": {"type": "api_error", "message": "Broke."}}


def test_a_silent_stream_gets_pings(rig, monkeypatch):
    monkeypatch.setitem(running.OPTIONS, "keep_alive", 0.01)
    pinged = threading.Event()
    http = scripted(rig, lambda _: pinged.wait(30), {"finish_reason": pb.FINISH_REASON_STOP})
    with http.stream("POST", "/v1/messages", json={"messages": [HI], "stream": True}) as response:
        lines = []
        for line in response.iter_lines():
            lines.append(line)
            if line == 'data: {"type":"ping"}':
                pinged.set()
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert (names[:2], names[-1]) == (["message_start", "ping"], "message_stop")


def test_each_thought_text_and_call_of_a_stream_is_a_block(rig):
    http = scripted(
        rig,
        *({"reasoning": "H"}, {"reasoning": "m."}, {"text": "Ye"}, {"text": "s."}),
        {"tool_call_piece": {"id": "a", "name": "read"}},
        {"tool_call_piece": {"arguments": CALL.arguments[:5]}},
        {"tool_call_piece": {"arguments": CALL.arguments[5:]}},
        {"tool_call": CALL},
        {"tool_call": ToolCall(id="b", name="clock", arguments="{}")},  # as an older service sends it
        {"finish_reason": pb.FINISH_REASON_TOOL_CALLS},
    )
    reply = ask(sdk_of(http), "Hi", stream=True)
    thought, words, *calls = reply.content
    assert (thought.thinking, words.text, reply.stop_reason) == ("Hm.", "Yes.", "tool_use")
    assert [(call.id, call.name, call.input) for call in calls] == [("a", "read", {"path": "é"}), ("b", "clock", {})]
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (8, 32, 60)


def test_an_omitted_thought_comes_back_in_its_signature(rig):
    http = scripted(rig, {"reasoning": "Olé"}, {"reasoning": "."}, {"finish_reason": pb.FINISH_REASON_STOP})
    [block] = ask(sdk_of(http), "Hi", True, thinking={"type": "adaptive", "display": "omitted"}).content
    assert (block.thinking, sent(HI, say("assistant", block.to_dict()), HI).messages[1].reasoning) == ("", "Olé.")
    for signature in ("T2zDqS4=", "vinotap:é", "vinotap:/w=="):
        foreign = {**block.to_dict(), "signature": signature}
        assert not sent(HI, say("assistant", foreign, text("Yes")), HI).messages[1].reasoning
