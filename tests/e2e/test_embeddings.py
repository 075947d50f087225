"""Embedding and reranking on a real server: its processes, leaving early, and sharing the cores."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import vinotap
from tests.support.api import posted
from tests.support.encoders import MINILM, RERANKER, passages
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server, run_vinotap, wait_for
from tests.support.speech import SPEECH_MODEL

BULK = {"model": MINILM, "input": passages(8, 300) * 256, "truncate": True}  # which no test waits for


@pytest.fixture(scope="module")
def running():
    with Server(TEXT_MODEL, MINILM, RERANKER) as server:
        yield server.ready()


@pytest.fixture
def server(running):
    yield running
    running.assert_serving()
    assert running.client.embed("The next request works.").embeddings


def is_working(server):
    [hosted] = [one for one in server.client.hosted_models() if one.model.id == MINILM]
    return hosted.load.running


def test_calls_are_counted_and_logged_and_no_process_has_torch(server):
    replies = server.client.embed(["a secret", "text"]), server.client.rerank("a secret", ["text"])
    for reply, method in zip(replies, ("Embed", "Rerank"), strict=True):
        assert server.metric("prompt_tokens_total", model=reply.model) >= reply.prompt_tokens > 0
        assert server.metric("requests_total", method=method) > 0
        wait_for(lambda method=method: f"{method} ok" in server.log)
    assert "secret" not in server.log
    assert not any("libtorch" in one.path for process in server.processes() for one in process.memory_maps())


def test_a_query_and_a_chat_do_not_wait_for_a_bulk_job_and_leaving_stops_it(server):
    cancelled = server.metric("cancellations_total", model=MINILM)
    with posted(server.http, "/v1/embeddings", json=BULK):
        wait_for(lambda: is_working(server))
        assert server.client.embed("A query").embeddings
        assert server.client.generate_unary("Hello", max_tokens=16, ignore_eos=True).usage.completion_tokens == 16
        assert is_working(server)
    wait_for(lambda: server.metric("cancellations_total", model=MINILM) > cancelled)
    wait_for(lambda: not is_working(server))


def test_a_deadline_stops_the_work(server):
    with pytest.raises(vinotap.VinotapError) as caught:
        server.client.embed(BULK["input"], truncate=True, timeout=1.5)
    assert caught.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: not is_working(server), 5)


def test_callers_at_once_get_what_they_get_alone(server):
    texts = passages(24, 30)
    with ThreadPoolExecutor(12) as pool:
        together = [reply.embeddings[0].values for reply in pool.map(server.client.embed, texts)]
    for text, vector in zip(texts, together, strict=True):
        assert server.client.embed(text).embeddings[0].values == pytest.approx(list(vector), abs=1e-6)


def test_check_tries_each_model_by_its_task(tiny):
    result = run_vinotap("check", MINILM, RERANKER, SPEECH_MODEL)
    print(result.stdout)
    verdicts = re.findall(r"^(\w+) +(passed|FAILED)", result.stdout, re.MULTILINE)
    assert (verdicts, result.returncode) == ([(one, "passed") for one in ("search", "batch", "ranking", "speech")], 0)
    result = run_vinotap("check", tiny("xlm_roberta_reranker").export)
    assert (re.findall(r"^ranking +(\w+)", result.stdout, re.MULTILINE), result.returncode) == (["FAILED"], 1)


def test_prepare_takes_models_of_every_task():
    result = run_vinotap("prepare", MINILM, RERANKER, SPEECH_MODEL)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 3), result.stderr
