"""A full cache, a full queue, and callers who leave."""

import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import pytest

import vinotap
from tests.support.models import PROSE
from tests.support.servers import wait_for
from vinotap.v1 import generation_pb2, generation_pb2_grpc

ENDLESS = {"ignore_eos": True, "temperature": 0}


@contextmanager
def grpc_call(server, stream, **fields):
    request = generation_pb2.GenerateRequest(**fields)
    with grpc.insecure_channel(server.target) as channel:
        stub = generation_pb2_grpc.GenerationServiceStub(channel)
        call = (
            stub.Generate(request)
            if stream
            else stub.GenerateUnary.future(generation_pb2.GenerateUnaryRequest(request=request))
        )
        yield
        call.cancel()


@contextmanager
def http_call(server, stream, **fields):
    body = json.dumps({"stream": stream, **fields}).encode()
    with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        yield


each_way = pytest.mark.parametrize("call", [grpc_call, http_call])
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@each_way
@streamed_or_not
def test_leaving_during_the_reply(text_server, call, stream):
    before, left = text_server.metric("generated_tokens_total"), text_server.metric("cancellations_total")
    with call(text_server, stream, prompt="Once", n=2, **ENDLESS):
        wait_for(lambda: text_server.metric("generated_tokens_total") > before + 4)
    text_server.wait_until_idle()  # left running, it would take minutes
    assert text_server.metric("cancellations_total") == left + 1
    text_server.assert_serving()


@each_way
@streamed_or_not
def test_leaving_during_the_prompt(text_server, call, stream):
    prompt = f"{uuid.uuid4()} {PROSE[:30_000]}"
    with call(text_server, stream, prompt=prompt, **ENDLESS):
        wait_for(lambda: text_server.load().running)
    text_server.wait_until_idle()
    # What the cache holds of the prompt shows how far the work went.
    before = text_server.metric("cached_tokens_total"), text_server.metric("prompt_tokens_total")
    with call(text_server, stream, prompt=prompt, **ENDLESS):
        wait_for(lambda: text_server.metric("prompt_tokens_total") > before[1])
    assert text_server.metric("cached_tokens_total") - before[0] <= 4 * 256
    text_server.assert_serving()


@each_way
@streamed_or_not
def test_leaving_while_queued_behind_a_full_cache(cramped_server, call, stream):
    begun = cramped_server.metric("queue_wait_seconds_count")
    with grpc_call(cramped_server, True, prompt=" a" * 400, **ENDLESS):
        wait_for(lambda: cramped_server.metric("queue_wait_seconds_count") > begun)
        with call(cramped_server, stream, prompt=" b" * 400, **ENDLESS):
            wait_for(lambda: cramped_server.load().waiting)
        wait_for(lambda: not cramped_server.load().waiting)
    cramped_server.wait_until_idle()
    assert cramped_server.metric("queue_wait_seconds_count") == begun + 1
    cramped_server.assert_serving()


def test_a_deadline_stops_the_work(text_server):
    before = text_server.metric("timeouts_total")
    with pytest.raises(vinotap.VinotapError) as caught:
        list(text_server.client.generate("Once", timeout=0.5, **ENDLESS))
    assert caught.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    text_server.wait_until_idle()
    assert text_server.metric("timeouts_total") == before + 1


def test_dropping_the_clients_generator_cancels(text_server):
    for event in text_server.client.generate("Once", **ENDLESS):
        if event.text:
            break
    text_server.assert_serving()


def test_past_max_requests_callers_are_refused_at_once(cramped):
    server = cramped.server
    with ExitStack() as calls:
        for _ in range(4):
            next(calls.enter_context(closing(server.client.generate("Once", **ENDLESS))))
        refusal = cramped.refusal("Hi")
        assert (refusal.status, refusal.code) == (429, "overloaded")
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).headers["retry-after"] == "1"
        assert server.health() == "ok"
        [replica] = server.http.get("/pool/status").json()["replicas"]
        assert replica["running"] + replica["waiting"] == 4


def test_a_tenant_that_fills_the_queue_and_the_cache_does_not_shut_another_out(cramped_server):
    request = generation_pb2.GenerateRequest(prompt=" b" * 100, max_tokens=4, **ENDLESS)
    with ExitStack() as calls:
        for _ in range(4):
            next(calls.enter_context(closing(cramped_server.client.generate(" a" * 100, **ENDLESS))))
        stub = generation_pb2_grpc.GenerationServiceStub(
            calls.enter_context(grpc.insecure_channel(cramped_server.target))
        )
        assert cramped_server.metric("tenant_requests_active", tenant="(none)") == 4
        *_, last = stub.Generate(request, metadata=[(vinotap.metadata.TENANT, "other")])
        assert last.done.usage.completion_tokens == 4
    cramped_server.assert_serving()


def test_callers_with_one_deadline_all_get_tokens(text_server):
    def tokens(index):
        reply = text_server.client.generate_unary(f"Story {index}:", budget={"deadline_ms": 6000}, **ENDLESS)
        return reply.usage.completion_tokens

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(tokens, range(12)))
    text_server.assert_serving()


def test_a_silent_stream_sends_comments(cramped_server):
    body = {"prompt": f"{uuid.uuid4()} {PROSE[:2000]}", "max_tokens": 1, "stream": True}
    assert cramped_server.http.post("/v1/completions", json=body).text.startswith(": keep-alive\n\n")
