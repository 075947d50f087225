"""Recordings in a chat, which reach the model as their transcripts."""

import base64
import uuid

import pytest

from tests.support.api import error_of, turns_of
from tests.support.in_process import LocalService
from tests.support.models import TEXT_MODEL
from tests.support.servers import Handler, http_server
from tests.support.speech import SENTENCE, SPEECH_MODEL, mute_video, silence, sound_file, spoken, words
from vinotap import assistant, audio, metadata, user
from vinotap_service.tasks.transcribe import task

BRIEF = {"max_tokens": 16, "temperature": 0}


@pytest.fixture(scope="module")
def service():
    # With one place, a chat that held its own while it was transcribed would be refused.
    one_place = "--max-requests", 1, "--tenant-requests", 1
    with LocalService(TEXT_MODEL, SPEECH_MODEL, *one_place, "--allow-image-host", "127.0.0.1") as service:
        yield service


@pytest.fixture
def transcriptions(monkeypatch):
    begun, transcribe = [], task.transcribe
    monkeypatch.setattr(task, "transcribe", lambda *given: begun.append(given) or transcribe(*given))
    return begun


def test_the_model_gets_the_transcript_and_a_conversation_keeps_it(service):
    name, question = str(uuid.uuid4()), "What is my name?"
    reply = service.client.generate_unary([user(audio(spoken()), question)], conversation_id=name, **BRIEF)
    [stored] = turns_of(service, name)[0].messages
    assert words(stored.content[0].text) == words(SENTENCE)
    tokens = service.client.tokenize([user(audio(spoken()), question)])
    assert (tokens, reply.usage.prompt_tokens) == (service.client.tokenize([stored]), len(tokens))
    assert "Anna" in reply.choices[0].text


def test_a_history_that_is_sent_again_is_transcribed_once_for_each_tenant(service, transcriptions, monkeypatch):
    uri = f"data:audio/flac;base64,{base64.b64encode(spoken(kind='flac')).decode()}"
    chat = [user(audio(uri))]
    for messages in chat, [*chat, assistant("Hello."), user("Who am I?")]:
        service.client.generate_unary(messages, **BRIEF)
    assert len(transcriptions) == 1
    monkeypatch.setattr(service.client, "_with", lambda _: [(metadata.TENANT, "other")])
    service.client.generate_unary(chat, **BRIEF)
    assert len(transcriptions) == 2


def test_a_repeated_turn_needs_its_recording_no_more(service):
    class Site(Handler):
        def do_GET(self):
            self.reply(200, spoken(kind="ogg"))

    options = {"conversation_id": str(uuid.uuid4()), "turn_id": "one", **BRIEF}
    with http_server(Site) as site:
        chat = [user(audio(f"http://127.0.0.1:{site.server_port}/a"))]
        first = service.client.generate_unary(chat, **options)
    again = service.client.generate_unary(chat, **options)
    assert (again.turn.repeated, again.choices) == (True, first.choices)
    assert error_of(service.client.generate_unary, [user(audio(spoken()))], **options).field == "turn_id"
    assert error_of(service.client.generate_unary, chat, **BRIEF).reason == "IMAGE_FETCH_FAILED"


def test_silence_is_said_to_be_silence(service):
    quiet = audio(sound_file(silence(2)))
    assert "[a recording with no speech]" in service.client.detokenize(service.client.tokenize([user(quiet)]))
    reply = service.client.generate_unary([user("Listen.", quiet)], **BRIEF)
    assert list(reply.warnings) == ["messages[0].content[1] has no speech."]


@pytest.mark.parametrize(
    ("part", "reason", "field"),
    [
        (lambda: audio(mute_video()), "INVALID_AUDIO", ""),
        (lambda: audio("data:audio/wav;base64,!"), "INVALID_AUDIO", ""),
        (lambda: audio(spoken(), language="Elvish"), "INVALID_VALUE", ".language"),
    ],
)
def test_an_error_names_its_part(service, part, reason, field):
    error = error_of(service.client.generate_unary, [user("Listen.", part())], **BRIEF)
    assert (error.reason, error.field) == (reason, f"messages[0].content[1]{field}")
    assert service.client.generate_unary([user("Hi")], **BRIEF).choices[0].text


def test_nothing_is_transcribed_for_an_unknown_model(service, transcriptions):
    error = error_of(service.client.generate_unary, [user(audio(spoken(kind="mp3")))], model="absent")
    assert (error.reason, transcriptions) == ("MODEL_NOT_FOUND", [])


def test_without_a_speech_model_the_error_says_what_to_serve(text_service):
    error = error_of(text_service.client.generate_unary, [user(audio(spoken()))])
    assert (error.reason, error.field, "whisper" in error.message) == ("UNSUPPORTED", "messages[0].content[0]", True)


def test_a_chat_with_a_recording_is_one_request_of_its_tenant(service):
    before = service.metric("tenant_requests_total")
    service.client.generate_unary([user(audio(sound_file(silence(1))))], max_tokens=1)
    assert service.metric("tenant_requests_total") == before + 1
