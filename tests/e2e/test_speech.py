"""Transcription on a real server: its processes, leaving early, and sharing the cores."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import vinotap
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server, wait_for
from tests.support.speech import SENTENCE, SPEECH_MODEL, mute_video, sound_file, spoken, story, words


@pytest.fixture(scope="module")
def running():
    with Server(TEXT_MODEL, SPEECH_MODEL) as server:
        yield server.ready()


@pytest.fixture
def server(running):
    yield running
    running.assert_serving()
    assert words(text_of(running.client.transcribe(spoken()))) == words(SENTENCE)


@pytest.fixture(scope="module")
def lecture():
    """Twenty minutes, which no test waits for."""
    return sound_file(np.tile(story(60)[0], 20))


def text_of(events):
    return "".join(event.segment.text for event in events)


def test_a_call_is_counted_and_logged_and_no_process_has_torch(server):
    seconds = server.metric("audio_seconds_total", model=SPEECH_MODEL)
    *_, last = server.client.transcribe(spoken())
    assert server.metric("audio_seconds_total") - seconds == pytest.approx(last.done.duration_seconds)
    assert server.metric("generated_tokens_total", model=SPEECH_MODEL) >= last.done.completion_tokens > 0
    wait_for(lambda: "Transcribe ok" in server.log)
    assert "Anna" not in server.log
    libraries = [[one.path for one in process.memory_maps()] for process in server.processes()]
    assert not any("libtorch" in path for paths in libraries for path in paths)
    decoding = [paths for paths in libraries if any("libavformat" in path for path in paths)]
    assert decoding
    assert not any("cygrpc" in path or "libopenvino" in path for paths in decoding for path in paths)


def test_a_refusal_crosses_from_the_helper(server):
    with pytest.raises(vinotap.VinotapError, match="audio has no sound track") as caught:
        next(server.client.transcribe(mute_video()))
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_leaving_and_a_deadline_stop_the_work(server, lecture):
    seconds = server.metric("audio_seconds_total")
    events = server.client.transcribe(lecture)
    next(event for event in events if event.HasField("segment"))
    events.close()
    wait_for(lambda: server.metric("cancellations_total", model=SPEECH_MODEL))
    with pytest.raises(vinotap.VinotapError) as caught:
        list(server.client.transcribe(lecture, timeout=1.5))
    assert caught.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    server.wait_until_idle()
    assert server.metric("audio_seconds_total") - seconds < 600


def test_a_voice_note_and_a_chat_do_not_wait_for_a_lecture(server, lecture):
    seconds = server.metric("audio_seconds_total")
    events = server.client.transcribe(lecture)
    next(events)
    assert words(text_of(server.client.transcribe(spoken()))) == words(SENTENCE)
    assert server.client.generate_unary("Hello", max_tokens=16, ignore_eos=True).usage.completion_tokens == 16
    assert server.metric("audio_seconds_total") - seconds < 600
    events.close()


def test_recordings_at_once_take_turns_and_give_what_they_give_alone(server):
    def arrivals(audio):
        return [(time.monotonic(), one.segment.text) for one in server.client.transcribe(audio) if one.segment.text]

    files = [sound_file(story(100, seed)[0], "flac") for seed in (1, 2)]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(arrivals, files)
    assert max(first[0][0], second[0][0]) < min(first[-1][0], second[-1][0])
    assert "".join(text for _, text in second) == text_of(server.client.transcribe(files[1]))
