"""Transcription with whisper-tiny, in this process."""

import difflib

import numpy as np
import pytest

import vinotap
from tests.support.in_process import LocalService
from tests.support.speech import (
    FORMATS,
    RATE,
    SENTENCE,
    SPEECH_MODEL,
    mute_video,
    silence,
    sound_file,
    speak,
    spoken,
    story,
    word_error_rate,
    words,
)
from tests.support.whisper_reference import reference_transcript

pytestmark = pytest.mark.slow

# Of espeak-ng's voices, whisper-tiny recognizes few, with transformers too.
ITALIAN = "Buongiorno. Mio fratello vive in una casa molto grande, e lavora in città tutti i giorni."


@pytest.fixture(scope="module")
def service():
    with LocalService(SPEECH_MODEL, "--max-audio-minutes", 6) as service:
        yield service


class Transcript:
    def __init__(self, service, audio, **options):
        first, *middle, last = service.client.transcribe(audio, **options)
        assert [one.WhichOneof("event") for one in (first, *middle, last)] == [
            "started",
            *["segment"] * len(middle),
            "done",
        ]
        self.started, self.segments, self.done = first.started, [one.segment for one in middle], last.done
        self.text = "".join(one.text for one in self.segments)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_voice_note_in_each_format(service, kind):
    heard = Transcript(service, sound_file(speak(), kind, 48000, "stereo"))
    assert word_error_rate(SENTENCE, heard.text) < 0.2
    assert (heard.started.model, heard.started.language, heard.started.language_name) == (SPEECH_MODEL, "en", "english")
    assert heard.done.duration_seconds == pytest.approx(len(speak()) / RATE, abs=0.1)
    assert heard.done.completion_tokens == sum(len(one.token_ids) for one in heard.segments)
    assert not heard.done.warnings


def test_five_minutes_are_as_right_as_transformers_and_lose_nothing_at_the_seams(service):
    samples, sentences = story(300)
    said, heard = " ".join(text for text, _, _ in sentences), Transcript(service, sound_file(samples, "flac"))
    ours, theirs = (word_error_rate(said, text) for text in (heard.text, reference_transcript(samples)))
    print(f"The word error rate is {ours:.1%}, and transformers' is {theirs:.1%}")
    assert ours <= theirs + 0.02

    times = [time for one in heard.segments for time in (one.start_seconds, one.end_seconds)]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(sentences[-1][2], abs=1)
    assert [one.index for one in heard.segments] == list(range(len(heard.segments)))
    assert 0 <= heard.done.timing.queue_ms < heard.done.timing.ttft_ms < heard.done.timing.total_ms

    windows = sorted({one.window_seconds for one in heard.segments})
    seams = np.array([*windows[1:], *(start + 30 for start in windows[:-1])])
    assert sum(any((start < seams) & (seams < end)) for _, start, end in sentences) >= 9
    spoken_at = [time for text, start, end in sentences for time in np.linspace(start, end, len(words(text)))]
    edits = difflib.SequenceMatcher(None, words(said), words(heard.text), autojunk=False).get_opcodes()
    for kind, first, last, heard_first, heard_last in edits:
        # Misheard words are replaced by about as many, or more. Lost or doubled ones are not.
        if kind in ("delete", "insert") or (last - first) - (heard_last - heard_first) > 1:
            assert abs(np.array(spoken_at[first : last + 1])[:, None] - seams).min() > 1.5, words(said)[first:last]


def test_speech_between_long_silences_keeps_its_time_also_across_a_seam(service):
    parts = silence(65), speak(), silence(25), speak(), silence(40)
    heard = Transcript(service, sound_file(np.concatenate(parts)))
    assert words(heard.text) == words(SENTENCE) * 2
    assert [heard.segments[at].start_seconds for at in (0, -1)] == pytest.approx([65, 90 + len(speak()) / RATE], abs=1)


@pytest.mark.parametrize(("gap", "noise"), [(9, 0), (10, 0), (11, 0), (10, 0.001), (11, 0.001)])
def test_a_short_phrase_after_a_long_pause_is_heard_whole_and_at_its_time(service, gap, noise):
    phrases = "My brother opened the window.", "The teacher wrote a long letter.", "Thank you."
    samples = np.concatenate([part for text in phrases for part in (speak(text), silence(gap))][:-1])
    samples += np.random.default_rng(0).normal(0, noise, len(samples))
    heard = Transcript(service, sound_file(samples), language="en")
    assert words(heard.text)[-3:] == ["letter", "thank", "you"]
    assert heard.segments[-1].start_seconds == pytest.approx((len(samples) - len(speak(phrases[-1]))) / RATE, abs=1)


@pytest.mark.parametrize("language", ["", "de"])
def test_silence_gives_no_text_and_takes_no_step(service, language):
    steps = service.metric("queue_wait_seconds_count")
    heard = Transcript(service, sound_file(silence(200), "flac"), language=language)
    assert (heard.segments, heard.started.language, heard.done.duration_seconds) == ([], language, 200)
    assert service.metric("queue_wait_seconds_count") == steps


def test_hiss_and_hum_give_no_text(service):
    hiss, hum = np.random.default_rng(0).normal(0, 0.003, 10 * RATE), 0.1 * np.sin(0.02 * np.arange(35 * RATE))
    for noise in hiss, hum:
        assert Transcript(service, sound_file(noise.astype(np.float32))).text == ""


def test_a_language_is_detected_obeyed_and_translated(service):
    audio = spoken(ITALIAN, voice="it")
    detected = Transcript(service, audio)
    assert (detected.started.language, detected.started.language_name) == ("it", "italian")
    assert {"molto", "grande", "giorni"} <= set(words(detected.text))
    for language in "it-CH", "Italian":
        assert Transcript(service, audio, language=language).text == detected.text
    assert Transcript(service, audio, language="es").text != detected.text
    translated = Transcript(service, audio, translate=True)
    assert translated.started.language == "it"
    assert "brother" in words(translated.text)


def test_a_prompt_guides_spelling_and_a_long_one_is_cut_with_a_warning(service):
    prompt = "This is Ana. Ana is my friend, and Ana lives here."
    assert "Anna" in Transcript(service, spoken()).text
    assert "Ana " in Transcript(service, spoken(), prompt=prompt).text.replace(",", "")
    long = Transcript(service, spoken(), prompt=" ".join(text for text, _, _ in story(20)[1]) * 5000)
    assert "house" in long.text
    assert list(long.done.warnings) == ["prompt is too long for this model. Its last 223 tokens were used."]


def test_a_temperature_is_used(service):
    assert {one.temperature for one in Transcript(service, spoken(), temperature=0.3).segments} == {0.3}


def test_a_cut_off_file_is_transcribed_with_a_warning(service):
    data = sound_file(np.concatenate([speak(), silence(10)]))
    heard = Transcript(service, data[: len(data) // 2])
    assert words(heard.text) == words(SENTENCE)
    assert "cut off" in heard.done.warnings[0]


def test_bad_requests_are_refused_before_the_first_event_and_the_next_works(service):
    for audio, options, reason, field in [
        (b"", {}, "INVALID_AUDIO", "audio"),
        (mute_video(), {"language": "en"}, "INVALID_AUDIO", "audio"),
        (sound_file(silence(400), "flac"), {"language": "en"}, "LIMIT_EXCEEDED", "audio"),
        (spoken(), {"language": "klingon"}, "INVALID_VALUE", "language"),
        (spoken(), {"language": "yue"}, "UNSUPPORTED", "language"),
        (spoken(), {"temperature": 1.1}, "INVALID_VALUE", "temperature"),
        (spoken(), {"temperature": float("nan")}, "INVALID_VALUE", "temperature"),
    ]:
        with pytest.raises(vinotap.VinotapError) as caught:
            next(service.client.transcribe(audio, **options))
        assert (caught.value.reason, caught.value.field) == (reason, field)
    assert words(Transcript(service, spoken()).text) == words(SENTENCE)
