"""Changes to what a conversation has stored: a turn answered again, its system prompt, its title, and its deletion."""

import uuid
from contextlib import closing

import pytest

from tests.support.api import error_of, turns_of
from vinotap import VinotapError, assistant, document, system, user
from vinotap.v1 import generation_pb2 as pb

BRIEF = {"max_tokens": 8, "temperature": 0}


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def say(text_service, name):
    return lambda *messages, **options: text_service.client.generate_unary(
        list(messages), conversation_id=name, **BRIEF | options
    )


def test_a_regenerated_turn_has_the_same_prompt_and_takes_the_old_ones_place(text_service, name, say):
    say(system("Be brief."), user("I am Ann."))
    old = say(user("Who am I?"), turn_id="old")
    again = {"revision": {"turn_id": "old"}, "turn_id": "new", "output_format": {"choice": {"values": ["Ann"]}}}
    new = say(**again)
    assert (new.turn.number, new.usage.prompt_tokens) == (2, old.usage.prompt_tokens)
    _, turn = turns_of(text_service, name)
    assert (turn.id, list(turn.messages), turn.reply) == ("new", [user("Who am I?")], assistant("Ann"))
    assert say(**again).turn.repeated
    assert error_of(say, **again | {"revision": {"turn_id": "old", "question": "Else"}}).field == "turn_id"
    assert error_of(say, revision={"turn_id": "old"}).reason == "CONFLICT"


def test_an_edit_keeps_the_files_and_removes_only_the_turns_that_the_caller_knows_of(text_service, name, say):
    file = document(b"It rained.", name="diary")
    say(system("Rhyme."), user(file, "What happened?"), turn_id="first")
    say(system("Be brief."), user("And then?"))
    revision = {"turn_id": "first", "question": "Was it wet?"}
    assert error_of(say, revision=revision).field == "revision.later_turns"
    too_long = error_of(say, revision=revision | {"question": "a " * 9000, "later_turns": 1})
    assert (too_long.reason, len(turns_of(text_service, name))) == ("CONTEXT_LENGTH_EXCEEDED", 2)
    reply = say(revision=revision | {"later_turns": 1})
    expected = text_service.client.tokenize([system("Be brief."), user(file, "Was it wet?")])
    assert reply.usage.prompt_tokens == len(expected)
    [turn] = turns_of(text_service, name)
    assert [part.document.data or part.text for part in turn.messages[0].content] == [b"It rained.", "Was it wet?"]


@pytest.mark.parametrize(
    ("change", "kept"), [({}, "old"), ({"question": "Go on"}, "new"), ({"continue_reply": True}, "new")]
)
def test_a_stopped_revision_is_stored_unless_it_only_regenerates(text_service, name, say, change, kept):
    say(user("Count to fifty."), turn_id="old")
    options = {"revision": {"turn_id": "old", **change}, "turn_id": "new", "max_tokens": 5000, "ignore_eos": True}
    with closing(text_service.client.generate([], conversation_id=name, **options)) as events:
        next(event for event in events if event.text)
    say(user("And?"), turn_id="next")  # waits for the turn before it
    assert [turn.id for turn in turns_of(text_service, name)] == [kept, "next"]


def test_a_continued_reply_is_the_one_that_was_never_cut(text_service, name, say):
    question = user("Count from one to twenty, in words.")
    whole = text_service.client.generate_unary([question], **BRIEF | {"max_tokens": 16}).choices[0].text
    start = say(question, turn_id="cut").choices[0].text
    assert turns_of(text_service, name)[0].finish_reason == pb.FINISH_REASON_LENGTH
    rest = say(revision={"turn_id": "cut", "continue_reply": True}).choices[0].text
    [turn] = turns_of(text_service, name)
    assert (start + rest, list(turn.messages), turn.reply) == (whole, [question], assistant(whole))


@pytest.mark.parametrize(
    ("messages", "options", "field"),
    [
        ([user("Hi")], {"revision": {"turn_id": "a"}}, "revision"),
        ([], {"revision": {}}, "revision.turn_id"),
        ([], {"revision": {"turn_id": "a"}, "turn_id": "a"}, "turn_id"),
        ([], {"revision": {"turn_id": "a", "later_turns": -1}}, "revision.later_turns"),
        ([], {"revision": {"turn_id": "a", "question": " "}}, "revision.question"),
        ([], {"revision": {"turn_id": "a"}, "continue_final_message": True}, "continue_final_message"),
        ([system("New"), user("Hi")], {"clear_system_prompt": True}, "clear_system_prompt"),
    ],
)
def test_what_cannot_be_a_revision(say, messages, options, field):
    say(user("Hi"), turn_id="a", max_tokens=1)
    assert error_of(say, *messages, **options).field == field


def test_a_cleared_system_prompt_stays_cleared(text_service, name, say):
    first = say(system("Rhyme."), user("Hi"))
    second = say(user("Go on"), clear_system_prompt=True)
    chat = [user("Hi"), assistant(first.choices[0].text), user("Go on")]
    assert second.usage.prompt_tokens == len(text_service.client.tokenize(chat))
    assert not text_service.client.conversation(name).system


def test_a_title_and_the_time_left(text_service, name, say):
    client = text_service.client
    assert error_of(client.rename_conversation, name, "Early").reason == "NOT_FOUND"
    say(user(document(b"It rained.", name="diary.txt"), ""))
    assert client.conversation(name).conversation.title == "diary.txt"
    client.rename_conversation(name, "Weather")
    say(user("And then?"))
    summary = client.conversation(name).conversation
    assert summary.title == "Weather"
    assert summary.idle_seconds + summary.expires_in_seconds == pytest.approx(7 * 86400)
    for title in (" ", "a" * 81):
        assert error_of(client.rename_conversation, name, title).field == "title"


def test_a_conversation_deleted_during_its_first_reply_stays_deleted(text_service, name, say):
    client = text_service.client
    events = client.generate([user("Hi")], conversation_id=name, max_tokens=400, ignore_eos=True)
    next(event for event in events if event.text)
    client.delete_conversation(name)
    with pytest.raises(VinotapError, match="was not stored"):
        list(events)
    assert error_of(client.conversation, name).reason == "NOT_FOUND"
    assert say(user("Anew")).turn.number == 1
