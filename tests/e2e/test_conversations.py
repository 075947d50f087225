import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import vinotap
from tests.support.api import RefusalError, chat_events, error_of, turns_of
from tests.support.servers import Server, wait_for
from tests.support.valkey import Valkey
from vinotap import user
from vinotap.v1 import generation_pb2 as pb


@pytest.fixture
def name():
    return f"\U0001f422 {uuid.uuid4()}"


def test_a_failed_turn_leaves_nothing_and_a_stopped_one_is_kept(text_server, name):
    client = text_server.client
    assert (
        error_of(client.generate_unary, [user("a " * 9000)], conversation_id=name).reason == "CONTEXT_LENGTH_EXCEEDED"
    )
    assert error_of(client.conversation, name).reason == "NOT_FOUND"
    options = {"conversation_id": name, "turn_id": "one", "ignore_eos": True}
    with closing(client.generate([user("Count.")], **options)) as events:
        seen = next(event.text for event in events if event.text)
    [turn] = wait_for(lambda: turns_of(text_server, name))
    assert turn.stopped
    assert turn.reply.content[0].text.startswith(seen)
    assert client.generate_unary([user("Count.")], **options).choices[0].finish_reason == pb.FINISH_REASON_CANCELLED
    text_server.assert_serving()


def test_the_http_face(text_server):
    http, before = text_server.http, text_server.http.get("/stats").json()["totals"]
    *tokens, done = chat_events(text_server, "Hello <b>", system_prompt="Be brief.", top_k=3)
    assert {tuple(token) for token in tokens} == {("type", "text", "elapsed_ms")}
    assert "".join(token["text"] for token in tokens) == done["full_response"]
    assert 0 <= done["queue_wait_ms"] < done["ttft_ms"] < done["total_ms"]
    assert min(done["tps"], done["total_tokens"], done["prefill_n"]) > 0
    session = {"session_id": done["session_id"]}
    history = http.get("/chat/history", params=session).json()
    assert (history["turns"], history["last_active_ago_s"] >= 0) == (1, True)
    said = [("system", "Be brief."), ("user", "Hello <b>"), ("assistant", done["full_response"])]
    assert history["history"] == [{"role": role, "content": content} for role, content in said]
    assert "Hello <b>" in [one["title"] for one in http.get("/chat/sessions").json()["sessions"]]
    stats = http.get("/stats").json()
    assert stats["totals"]["live_conversations"] == before["live_conversations"] + 1
    assert stats["totals"]["generated_tokens"] == before["generated_tokens"] + done["total_tokens"]
    assert 0 < stats["recent"]["ttft_ms"]["p50"] <= stats["recent"]["ttft_ms"]["p99"]
    assert [http.post("/chat/reset", json=session).json()["deleted"] for _ in range(2)] == [True, False]
    assert [http.get("/chat/history", params=one).status_code for one in (session, {})] == [404, 400]
    with pytest.raises(RefusalError, match="message is empty"):
        chat_events(text_server, " ")


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_each_acknowledged_turn_survives_kill_9_and_two_processes_never_interleave(tiny_export, tmp_path, kind):
    with ExitStack() as stack:
        valkey = stack.enter_context(Valkey(tmp_path))
        flags = (tiny_export, *(("--store", valkey.url) if kind == "valkey" else ("--data-dir", tmp_path / "data")))
        servers = [stack.enter_context(Server(*flags)) for _ in range(2)]
        acknowledged, failures = [], set()

        def talk(server):
            while server.process.poll() is None:
                try:
                    reply = server.client.generate_unary([user("Hi")], conversation_id="shared", max_tokens=4)
                    acknowledged.append((reply.turn.number, reply.turn.turn_id, reply.choices[0].text))
                except vinotap.VinotapError as error:
                    failures.add(error.reason)

        with ThreadPoolExecutor(2) as pool:
            pool.map(talk, [server.ready() for server in servers])
            try:
                wait_for(lambda: len(acknowledged) > 20 and "CONFLICT" in failures)
            finally:
                for victim in (*servers, valkey):
                    victim.kill()
        again = stack.enter_context(Server(*flags)).ready()
        if kind == "valkey":
            assert again.http.post("/chat", json={"message": "Hi"}).json()["error"]["code"] == "store_unavailable"
            again.assert_serving()
        valkey.start()
        stored = [
            (number, turn.id, turn.reply.content[0].text) for number, turn in enumerate(turns_of(again, "shared"), 1)
        ]
        assert set(acknowledged) <= set(stored)
        assert len(stored) <= len(acknowledged) + 2


def test_a_store_that_fails_during_a_reply_is_an_error_and_no_done(tiny_export, tmp_path):
    with Valkey(tmp_path) as valkey, Server(tiny_export, "--store", valkey.url) as server:
        chat_events(server.ready(), "One", session_id="a")
        valkey.client.config_set("maxmemory", 1)
        *_, last = chat_events(server, "Two", session_id="a")
        assert (last["type"], last["code"]) == ("error", "store_full")
        assert len(turns_of(server, "a")) == 1
