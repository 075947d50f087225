"""What /v1/responses sends to a service, and what it makes of one that fails."""

import grpc
import openai
import pytest

import vinotap
from tests.client.standins import StandIn, refuse
from tests.support.responses import create, events_of
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import ToolCall
from vinotap_gateway.dialects.responses.requests import ResponseBody


def scripted(monkeypatch, *events, fails=False):
    def generate(self, request, context):
        yield pb.GenerateResponse(accepted=pb.Accepted(model="a", choices=1))
        yield from (pb.GenerateResponse(**event) for event in events)
        if fails:
            refuse(context, grpc.StatusCode.UNAVAILABLE, "MODEL_FAILED", "a has failed.")
        yield pb.GenerateResponse(done=pb.Summary())

    monkeypatch.setattr(StandIn, "Generate", generate)


def test_the_items_of_one_reply_become_one_message():
    def call(name):
        return {"type": "function_call", "call_id": name, "name": name, "arguments": "{}", "id": None}

    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        {"role": "user", "content": "Go"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait", "annotations": []}]},
        call("f"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "More"}], "content": None},
        call("g") | {"namespace": "n"},
        {"type": "function_call_output", "call_id": "g", "output": [{"type": "input_text", "text": "2"}]},
        {"type": "function_call_output", "call_id": "f", "output": "1"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "assistant", "content": "Yes"},
    ]
    body = ResponseBody.model_validate({"instructions": "Top", "input": items})
    f, g = ToolCall(id="f", name="f", arguments="{}"), ToolCall(id="g", name="n.g", arguments="{}")
    (reply := vinotap.assistant("Wait", tool_calls=[f, g])).reasoning = "Hm\n\nMore"
    assert list(body.to_proto(body.input).messages) == [
        *(vinotap.system("Top"), vinotap.system("Rules"), vinotap.user("Go"), reply),
        *(vinotap.tool_result(g, "2"), vinotap.tool_result(f, "1"), vinotap.assistant("No"), vinotap.assistant("Yes")),
    ]


def test_items_follow_the_order_in_which_they_were_written(rig, monkeypatch):
    scripted(
        monkeypatch,
        {"reasoning": "Hm"},
        {"text": "One"},
        {"tool_call_piece": {"id": "1", "name": "f", "arguments": "{"}},
        {"text": "", "logprobs": [{"token": {"piece": "}"}}]},
        {"tool_call_piece": {"arguments": "}"}},
        {"tool_call": {"id": "1", "name": "f", "arguments": "{}"}},
        {"tool_call": {"id": "2", "name": "f", "arguments": "{}"}},
        {"text": "Two"},
        {"tool_call_piece": {"index": 2, "id": "3", "name": "f", "arguments": '{"a'}},
        {"finish_reason": pb.FINISH_REASON_LENGTH},
    )
    rig.serve("a")
    output = create(rig.gateway(), True, input="Hi", store=False)["output"]
    assert [item.get("call_id", item["type"]) for item in output] == ["reasoning", "message", "1", "2", "message", "3"]
    assert [item["status"] for item in output] == ["completed"] * 5 + ["incomplete"]
    assert len({item["id"] for item in output}) == 6


def test_an_empty_answer_is_still_a_message(rig, monkeypatch):
    scripted(monkeypatch, {"finish_reason": pb.FINISH_REASON_STOP})
    rig.serve("a")
    [message] = create(rig.gateway(), True, input="Hi", store=False)["output"]
    assert message["content"][0]["text"] == ""


def test_a_failure_in_mid_stream_is_an_error_and_a_failed_response(rig, monkeypatch):
    scripted(monkeypatch, {"text": "Hel"}, fails=True)
    rig.serve("a")
    http = rig.gateway()
    *_, delta, error, failed = events_of(http.post("/v1/responses", json={"input": "Hi", "stream": True}))
    assert (delta["delta"], error["code"], failed["type"]) == ("Hel", "model_failed", "response.failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": "a has failed."}
    with (
        openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused") as sdk,
        pytest.raises(openai.APIError, match="a has failed"),
    ):
        list(sdk.responses.create(model="a", input="Hi", stream=True))


def test_the_steps_of_a_chat_stay_on_one_replica_which_need_not_store_them(rig):
    replicas, http = [rig.serve("a"), rig.serve("a")], rig.gateway()
    for steps in range(1, 4):
        chat = [{"role": "user", "content": text} for text in ("Hi", "a", "b")[:steps]]
        assert create(http, input=chat)["store"] is False  # the stand-ins have no ResponseService
    assert sorted(len(one.seen("Generate")) for one in replicas) == [0, 3]
