"""What a request's body and its reply may cost the gateway, and other tenants."""

import json
import threading
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from pydantic import ValidationError

from tests.client.standins import StandIn
from tests.support.hostile_connections import CHAT, HI, costly_bodies, dial, head
from tests.support.servers import wait_for
from vinotap import AsyncClient
from vinotap.v1 import conversation_pb2, embedding_pb2, response_pb2
from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core import fields
from vinotap_gateway.dialects.openai.requests import ChatBody
from vinotap_gateway.dialects.responses.requests import ResponseBody

ANN, BOB = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob"))
DEFAULTS = {"max_values": 10**6, "max_text_mb": 8, "max_messages": 4096, "max_request_mb": 64, "max_buffered_mb": 512}
UNSTREAMED = {
    CHAT: {"messages": [HI]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "store": False},
    "/v1/messages": {"messages": [HI]},
    "/api/chat": {"messages": [HI], "stream": False},
    "/api/generate": {"prompt": "Hi", "stream": False},
}
EMBEDDING = {"/v1/embeddings": {"input": "Hi"}, "/api/embed": {"input": "Hi"}}


def answer_with(monkeypatch, text):
    reply = pb.GenerateUnaryResponse(choices=[pb.Choice(text=text, finish_reason=pb.FINISH_REASON_STOP)])
    monkeypatch.setattr(StandIn, "GenerateUnary", lambda *_: reply)


def test_a_costly_body_is_refused_before_its_conversion(rig, monkeypatch):
    monkeypatch.delattr(fields, "Struct")  # a conversion would be a 500
    http, bodies = rig.gateway(target=("127.0.0.1:1",), max_values=150_000), costly_bodies(90_000)
    for name, words in {
        **dict.fromkeys(("template values", "template keys", "parts", "prompts", "images"), "--max-values"),
        "unknown keys": "more than 1000 fields",
        "results of a long name": "at most 1024 characters",
        "a long namespace": "at most 1024 characters",
    }.items():
        path, body = bodies[name]
        response = http.post(path, json=body)
        assert (response.status_code, words in response.text) == (400, True), name


@pytest.mark.parametrize("wrong", [{"stop": [0] * 9}, {"logit_bias": dict.fromkeys("abc", 0)}, {"tools": [0] * 9}])
def test_validation_stops_at_a_lists_first_error(wrong):
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [], **wrong})
    assert caught.value.error_count() == 1


def test_validation_stops_early_in_a_field_that_is_named_like_a_part_of_a_schema():
    with pytest.raises(ValidationError) as caught:
        ResponseBody.model_validate(costly_bodies(900)["wrong metadata"][1])
    assert caught.value.error_count() == 1


def test_thousands_of_pieces_are_joined(rig):
    """Appended one by one, each of these would leave 45 GB behind in its protobuf message."""
    service, http, bodies = rig.serve("a"), rig.gateway(**DEFAULTS), costly_bodies()
    for name in ("thoughts", "reasoning items", "begun items"):
        path, body = bodies[name]
        assert http.post(path, json=body | {"store": False}).status_code == 200
    thoughts, reasoning, begun = (request.messages[0] for request, _ in service.seen("Generate"))
    assert thoughts.reasoning == begun.content[0].text == "a" * 400 * 15_000
    assert reasoning.reasoning == "\n\n".join(["a" * 400] * 15_000)


def test_long_work_holds_up_no_other_request_and_stops_when_its_caller_leaves(rig, monkeypatch):
    began, ended, to_proto = threading.Event(), threading.Event(), ChatBody.to_proto

    def endless_if_asked(body):
        try:
            while body.model == "endless" and not ended.wait(0.01):
                began.set()
                ChatBody.model_validate({"messages": []})
        except BaseException:
            ended.set()
            raise
        return to_proto(body)

    monkeypatch.setattr(ChatBody, "to_proto", endless_if_asked)
    rig.serve("a")
    http, many = rig.gateway(keys=["ann", "bob"]), {"messages": [HI], "stop_token_ids": [1] * 3000}
    rig.callback(ended.set)
    with dial(http.base_url.port) as connection:
        body = json.dumps(many | {"model": "endless"}).encode()
        connection.sendall(head(CHAT, "ann", len(body)) + body)
        assert began.wait(5)
        assert http.post(CHAT, json=many, headers=BOB).status_code == 200
        assert http.post(CHAT, json={"messages": [HI]}, headers=ANN).status_code == 200
    assert ended.wait(5)
    assert http.post(CHAT, json=many, headers=ANN).status_code == 200


def test_honest_sizes_pass(rig):
    service, http = rig.serve("a"), rig.gateway(**DEFAULTS)
    bias, choices = dict.fromkeys(range(262_144), -1.5), [f"choice {index}" for index in range(3000)]
    for extra in ({"logit_bias": bias}, {"guided_choice": choices}):
        assert http.post(CHAT, json={"messages": [HI], **extra}, timeout=60).status_code == 200
    biased, guided = (request for request, _ in service.seen("Generate"))
    assert (dict(biased.logit_bias), guided.output_format.choice.values) == (bias, choices)


def test_one_tenants_bodies_leave_room_for_anothers(rig):
    rig.serve("a")
    http, padded = rig.gateway(keys=["ann", "bob"], max_buffered_mb=4), {"messages": [HI], "x": " " * 2**20}

    def refusal_beside_an_unfinished_body():
        """If ann's second body overtakes her first, the first is refused instead, and no room stays taken."""
        with dial(http.base_url.port) as unfinished:
            unfinished.sendall(head(CHAT, "ann", 2**22) + b" " * (2**22 - 1))
            refused = http.post(CHAT, json=padded, headers=ANN)
            assert http.post(CHAT, json=padded, headers=BOB).status_code == 200
            return refused.status_code == 429 and refused

    assert "--max-buffered-mb" in wait_for(refusal_beside_an_unfinished_body, 5).text


def test_every_reply_that_could_be_streamed_is_bounded(rig, monkeypatch):
    answer_with(monkeypatch, "\0" * 200_000)  # six times as long in JSON
    rig.serve("a")
    tight, roomy = rig.gateway(max_reply_mb=1), rig.gateway(max_reply_mb=8)
    for path, body in UNSTREAMED.items():
        refused = tight.post(path, json=body)
        assert (refused.status_code, "(--max-reply-mb). Stream it" in refused.text) == (400, True), path
        assert len(json.dumps(roomy.post(path, json=body).json())) > 2**20


def test_embeddings_and_what_is_stored_may_be_larger(rig, monkeypatch):
    said = [{"role": "ROLE_USER", "content": [{"text": "a" * 2**20}]}]
    items = json.dumps([{"id": "1", "role": "user", "content": "a" * 2**20}]).encode()

    async def response(*_):
        return response_pb2.StoredResponse(input=items, output=items, details=b"{}")

    async def chain(*_):
        return [await response()]

    vectors = embedding_pb2.EmbedResponse(embeddings=[{"values": [0.1] * 1000}] * 100)
    history = conversation_pb2.GetConversationResponse(turns=[{"messages": said, "reply": said[0]}])
    monkeypatch.setattr(StandIn, "Embed", lambda *_: vectors)
    monkeypatch.setattr(StandIn, "GetConversation", lambda *_: history)
    monkeypatch.setattr(AsyncClient, "response", response)
    monkeypatch.setattr(AsyncClient, "response_chain", chain)
    rig.serve("a")
    http = rig.gateway(max_reply_mb=1)
    for path, body in EMBEDDING.items():
        assert len(http.post(path, json=body).content) > 2**20, path
    for path in ("/chat/history?session_id=a", "/v1/responses/a", "/v1/responses/a/input_items"):
        assert len(http.get(path).content) > 2**20, path


def test_a_response_that_is_refused_for_its_size_is_not_stored(rig, monkeypatch):
    async def store(self, response):
        stored.append(response.id)

    stored = []
    answer_with(monkeypatch, "\0" * 200_000)
    monkeypatch.setattr(AsyncClient, "store_response", store)
    rig.serve("a")
    assert rig.gateway(max_reply_mb=1).post("/v1/responses", json={"input": "Hi"}).status_code == 400
    assert [rig.gateway().post("/v1/responses", json={"input": "Hi"}).json()["id"]] == stored


@contextmanager
def unread_replies(http):
    """Two for ann, of which the second is past her share."""
    with dial(http.base_url.port, 30) as first, dial(http.base_url.port, 30) as second:
        for unread, path in (first, CHAT), (second, "/v1/responses"):
            body = json.dumps(UNSTREAMED[path]).encode()
            unread.sendall(head(path, "ann", len(body)) + body)
            assert unread.recv(12) == b"HTTP/1.1 200"
        yield


def test_finished_replies_are_sent_and_count_until_their_caller_leaves_or_is_dropped(rig, monkeypatch):
    def ask(http, key):
        return http.post("/v1/embeddings", json={"input": "Hi"}, headers=key)

    answer_with(monkeypatch, "a" * 2**24)
    service = rig.serve("a")
    with unread_replies(http := rig.gateway(["ann", "bob"], max_buffered_mb=32)):
        assert "--max-buffered-mb" in ask(http, ANN).text
        assert not service.seen("Embed")
        assert ask(http, BOB).status_code == 200
    wait_for(lambda: ask(http, ANN).status_code == 200, 20)
    with unread_replies(http := rig.gateway(["ann", "bob"], max_buffered_mb=32, progress_timeout=1)):
        wait_for(lambda: ask(http, ANN).status_code == 200, 20)


@pytest.mark.parametrize(("milliseconds", "header"), [(0, "1"), (1500, "2"), (3_600_000, "3600")])
def test_a_tenants_limit_is_each_dialects_429(rig, monkeypatch, milliseconds, header):
    def refuse(self, method, request, context):
        (reason := Any()).Pack(error_details_pb2.ErrorInfo(reason="RATE_LIMITED"))
        (wait := error_details_pb2.RetryInfo()).retry_delay.FromMilliseconds(milliseconds)
        (retry := Any()).Pack(wait)
        status = status_pb2.Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], message="Slow down.")
        status.details.extend([reason, retry])
        context.abort_with_status(rpc_status.to_status(status))

    monkeypatch.setattr(StandIn, "_find", refuse)
    rig.serve("a")
    http = rig.gateway()
    others = {"/chat": {"message": "Hi"}, **EMBEDDING}
    for path, body in (UNSTREAMED | others | {"/v2/rerank": {"query": "a", "documents": ["b"]}}).items():
        for stream in (False, True):
            response = http.post(path, json=body | {"stream": stream})
            assert (response.status_code, response.headers["retry-after"]) == (429, header), path
            error = response.json()["error"]
            assert error == "Slow down." if path.startswith("/api/") else error["type"] == "rate_limit_error"
