"""What a stored conversation adds to a request, and what a request adds to it."""

import base64
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import chat_events, error_of, turns_of
from tests.support.in_process import LocalService
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Handler, http_server
from vinotap import assistant, system, user

BRIEF = {"max_tokens": 8, "temperature": 0}


@pytest.fixture
def name():
    return f"\U0001f422 {uuid.uuid4()}"


def test_a_turn_is_answered_as_the_whole_chat_would_be(text_service, name):
    client, whole = text_service.client, []
    for number, new in enumerate([[system("Be brief."), user("I am Ann.")], [user("Who am I?")]], 1):
        reply = client.generate_unary(new, conversation_id=name, **BRIEF)
        whole += new
        assert (reply.turn.number, reply.usage.prompt_tokens) == (number, len(client.tokenize(whole)))
        whole.append(assistant(reply.choices[0].text))
    assert [one for turn in turns_of(text_service, name) for one in (*turn.messages, turn.reply)] == whole
    changed = client.generate_unary([system("Rhyme."), user("Go on")], conversation_id=name, **BRIEF)
    assert changed.usage.prompt_tokens == len(client.tokenize([system("Rhyme."), *whole[1:], user("Go on")]))


def test_a_repeated_turn_returns_the_stored_reply(text_service, name):
    options = {"conversation_id": name, "turn_id": "one", "max_tokens": 12, "temperature": 1.5}
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: text_service.client.generate_unary([user("Hi")], **options), range(3)))
    assert sorted(reply.turn.repeated for reply in replies) == [False, True, True]
    assert replies[0].choices == replies[1].choices == replies[2].choices
    assert error_of(text_service.client.generate_unary, [user("Other")], **options).field == "turn_id"
    assert len(turns_of(text_service, name)) == 1


def test_turns_at_once_follow_each_other(text_service, name):
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(
            lambda _: text_service.client.generate_unary([user("Hi")], conversation_id=name, **BRIEF), range(3)
        )
    lengths = [length for _, length in sorted((reply.turn.number, reply.usage.prompt_tokens) for reply in replies)]
    assert lengths[0] < lengths[1] < lengths[2]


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
def test_what_cannot_be_a_turn(text_service, source, options, field):
    assert error_of(text_service.client.generate_unary, source, **options).field == field


@pytest.mark.slow
def test_thirty_turns_outgrow_a_small_context_and_mostly_hit_the_cache(name):
    with LocalService(TEXT_MODEL, "--max-context", 768) as service:
        cheap = 0
        for index in range(30):
            question = PROSE[100 * index :][:100]
            *_, done = chat_events(service, question, session_id=name, system_prompt="Be brief.")
            cheap += done["prefill_n"] <= len(service.client.tokenize(question)) + 64
        assert cheap >= 24
        kept = [
            one for turn in turns_of(service, name)[done["dropped_turns"] :] for one in (turn.messages[1], turn.reply)
        ]
        last = service.client.generate_unary([user("Hi")], conversation_id=name, max_tokens=0)
        assert done["dropped_turns"] > 10
        assert last.usage.prompt_tokens == len(service.client.tokenize([system("Be brief."), *kept, user("Hi")]))
        assert len(turns_of(service, name)) == 31


def test_a_picture_outlives_its_url(vision_service, name):
    class Once(Handler):
        def do_GET(self):
            self.reply(200, number_png(582))

    with http_server(Once) as site:
        chat_events(vision_service, "Look.", images=[f"http://127.0.0.1:{site.server_port}/a"], session_id=name)
    assert (
        "582" in chat_events(vision_service, NUMBER_QUESTION, session_id=name, max_new_tokens=24)[-1]["full_response"]
    )
    [stored] = vision_service.http.get("/chat/history", params={"session_id": name}).json()["history"][0]["images"]
    assert base64.b64decode(stored.partition(",")[2]) == number_png(582)
