import base64
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

import vinotap
from tests.support.api import RefusalError, chat_events
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Handler, Server, http_server, wait_for
from tests.support.valkey import Valkey
from vinotap import assistant, system, user
from vinotap.v1 import generation_pb2 as pb

BRIEF = {"max_tokens": 8, "temperature": 0}


@pytest.fixture
def name():
    return f"\U0001f422 {uuid.uuid4()}"


def turns_of(server, name):
    with suppress(vinotap.VinotapError):
        return list(server.client.conversation(name).turns)
    return []


def refusal(call, *arguments, **options):
    with pytest.raises(vinotap.VinotapError) as caught:
        call(*arguments, **options)
    return caught.value


def test_a_turn_is_answered_as_the_whole_chat_would_be(text_server, name):
    client, whole = text_server.client, []
    for number, new in enumerate([[system("Be brief."), user("I am Ann.")], [user("Who am I?")]], 1):
        reply = client.generate_unary(new, conversation_id=name, **BRIEF)
        whole += new
        assert (reply.turn.number, reply.usage.prompt_tokens) == (number, len(client.tokenize(whole)))
        whole.append(assistant(reply.choices[0].text))
    assert [one for turn in turns_of(text_server, name) for one in (*turn.messages, turn.reply)] == whole
    changed = client.generate_unary([system("Rhyme."), user("Go on")], conversation_id=name, **BRIEF)
    assert changed.usage.prompt_tokens == len(client.tokenize([system("Rhyme."), *whole[1:], user("Go on")]))


def test_a_repeated_turn_returns_the_stored_reply(text_server, name):
    options = {"conversation_id": name, "turn_id": "one", "max_tokens": 12, "temperature": 1.5}
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: text_server.client.generate_unary([user("Hi")], **options), range(3)))
    assert sorted(reply.turn.repeated for reply in replies) == [False, True, True]
    assert replies[0].choices == replies[1].choices == replies[2].choices
    assert refusal(text_server.client.generate_unary, [user("Other")], **options).field == "turn_id"
    assert len(turns_of(text_server, name)) == 1


def test_turns_at_once_follow_each_other(text_server, name):
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(
            lambda _: text_server.client.generate_unary([user("Hi")], conversation_id=name, **BRIEF), range(3)
        )
    lengths = [length for _, length in sorted((reply.turn.number, reply.usage.prompt_tokens) for reply in replies)]
    assert lengths[0] < lengths[1] < lengths[2]


def test_a_failed_turn_leaves_nothing_and_a_stopped_one_is_kept(text_server, name):
    client = text_server.client
    assert refusal(client.generate_unary, [user("a " * 9000)], conversation_id=name).reason == "CONTEXT_LENGTH_EXCEEDED"
    assert refusal(client.conversation, name).reason == "NOT_FOUND"
    options = {"conversation_id": name, "turn_id": "one", "ignore_eos": True}
    with closing(client.generate([user("Count.")], **options)) as events:
        seen = next(event.text for event in events if event.text)
    [turn] = wait_for(lambda: turns_of(text_server, name))
    assert turn.stopped
    assert turn.reply.content[0].text.startswith(seen)
    assert client.generate_unary([user("Count.")], **options).choices[0].finish_reason == pb.FINISH_REASON_CANCELLED
    text_server.assert_serving()


@pytest.mark.parametrize(
    ("source", "options", "field"),
    [
        ("raw", {"conversation_id": "a"}, "conversation_id"),
        ([system("Only")], {"conversation_id": "a"}, "conversation_id"),
        ([user("Hi")], {"conversation_id": "a" * 257}, "conversation_id"),
        ([user("Hi")], {"conversation_id": "a", "n": 2}, "n"),
        ([user("Hi")], {"turn_id": "a"}, "turn_id"),
    ],
)
def test_what_cannot_be_a_turn(text_server, source, options, field):
    assert refusal(text_server.client.generate_unary, source, **options).field == field


@pytest.mark.slow
def test_thirty_turns_outgrow_a_small_context_and_mostly_hit_the_cache(name):
    with Server(TEXT_MODEL, "--max-context", 768) as server:
        server.ready()
        cheap = 0
        for index in range(30):
            question = PROSE[100 * index :][:100]
            *_, done = chat_events(server, question, session_id=name, system_prompt="Be brief.")
            cheap += done["prefill_n"] <= len(server.client.tokenize(question)) + 64
        assert cheap >= 24
        kept = [
            one for turn in turns_of(server, name)[done["dropped_turns"] :] for one in (turn.messages[1], turn.reply)
        ]
        last = server.client.generate_unary([user("Hi")], conversation_id=name, max_tokens=0)
        assert done["dropped_turns"] > 10
        assert last.usage.prompt_tokens == len(server.client.tokenize([system("Be brief."), *kept, user("Hi")]))
        assert len(turns_of(server, name)) == 31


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


def test_a_picture_outlives_its_url(vision_server, name):
    class Once(Handler):
        def do_GET(self):
            self.reply(200, number_png(582))

    with http_server(Once) as site:
        chat_events(vision_server, "Look.", images=[f"http://127.0.0.1:{site.server_port}/a"], session_id=name)
    assert "582" in chat_events(vision_server, NUMBER_QUESTION, session_id=name, max_new_tokens=24)[-1]["full_response"]
    [stored] = vision_server.http.get("/chat/history", params={"session_id": name}).json()["history"][0]["images"]
    assert base64.b64decode(stored.partition(",")[2]) == number_png(582)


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
