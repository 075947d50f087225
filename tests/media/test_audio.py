"""Decoding sound files, and finding silence in them."""

import io
import tracemalloc
import wave

import numpy as np
import pytest
from scipy.signal import correlate

from tests.support.servers import Handler, http_server
from tests.support.speech import FORMATS, RATE, mute_video, silence, sound_file, speak, spoken
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.audio import AudioReader
from vinotap_service.media.audio_levels import is_steady, leading_silence, quietest_place


def decode(data, max_minutes=10):
    return AudioReader(data, "audio", max_minutes).read(0, 100 * RATE)


def refusal(data, **options):
    with pytest.raises(RequestError) as caught:
        decode(data, **options)
    assert caught.value.field == "audio"
    return caught.value.reason, str(caught.value)


def likeness(samples, original):
    samples = samples.astype(float)
    return correlate(samples, original).max() / np.linalg.norm(samples) / np.linalg.norm(original)


def wav(frames, channels=1, rate=RATE):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(frames)
    return data.getvalue()


def pcm(samples):
    return (samples * 32767).astype(np.int16)


@pytest.mark.parametrize(
    ("kind", "rate", "layout", "codec"),
    [
        *((kind, 48000, "stereo", None) for kind in FORMATS),
        ("wav", 8000, "mono", "pcm_mulaw"),
        ("wav", 192000, "5.1", "pcm_f32le"),
        ("wav", 11025, "mono", "pcm_u8"),
        ("mp3", 22050, "mono", None),
        ("m4a", 44100, "mono", "alac"),
        ("flac", 96000, "7.1", None),
    ],
)
def test_every_format_gives_the_same_sound(kind, rate, layout, codec):
    piece = decode(sound_file(speak(), kind, rate, layout, codec))
    assert (piece.is_last, piece.warnings) == (True, ())
    assert len(piece.samples) == pytest.approx(len(speak()), abs=RATE / 10)
    assert likeness(piece.samples, speak()) > 0.9


@pytest.mark.parametrize("channels", [2, 3, 9, 32])
def test_speech_on_only_the_last_of_many_channels_is_heard(channels):
    frames = np.zeros((len(speak()), channels), np.int16)
    frames[:, -1] = pcm(speak())
    assert likeness(decode(wav(frames.tobytes(), channels)).samples, speak()) > 0.99


def test_a_file_that_changes_its_rate_midway_is_read_to_its_end():
    parts = [sound_file(speak(), "mp3", rate, write_xing="0", id3v2_version="0") for rate in (16000, 44100)]
    piece = decode(b"".join(parts))
    assert len(piece.samples) == pytest.approx(2 * len(speak()), abs=RATE / 2)
    assert likeness(piece.samples[-len(speak()) :], speak()) > 0.9


def test_files_that_were_written_as_streams_have_no_length_and_get_no_warning():
    piped = bytearray(spoken())
    piped[4:8] = piped[(at := piped.index(b"data") + 4) : at + 4] = b"\xff" * 4
    for data in bytes(piped), sound_file(speak(), "webm", live="1"), sound_file(speak(), "mp3", write_xing="0"):
        piece = decode(data)
        assert not piece.warnings
        assert len(piece.samples) == pytest.approx(len(speak()), abs=RATE / 5)


def test_two_readers_that_take_turns_give_the_whole_without_holding_it():
    whole = np.random.default_rng(0).integers(-999, 999, 700 * RATE, np.int16)
    first, second = (AudioReader(wav(whole.tobytes()), "audio", 60) for _ in range(2))
    tracemalloc.start()
    for start in range(0, 690 * RATE, 30 * RATE):
        assert np.array_equal(first.read(start, 30 * RATE).samples, whole[start : start + 30 * RATE])
    assert second.read(690 * RATE, 30 * RATE) is None
    last = second.read(690 * RATE, 30 * RATE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert last.is_last
    assert np.array_equal(last.samples, whole[690 * RATE :])
    assert peak < whole.nbytes / 4


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "m4a"])
def test_a_cut_off_file_gives_its_start_and_a_warning(kind):
    data = sound_file(np.tile(speak(), 3), kind)
    piece = decode(data[: len(data) // 2])
    assert len(speak()) < len(piece.samples) < 2 * len(speak())
    assert "audio is cut off" in piece.warnings[0]


def test_damage_in_the_middle_is_passed_over_with_a_warning():
    data = bytearray(sound_file(np.tile(speak(), 3), "flac"))
    data[len(data) // 2 : len(data) // 2 + 20_000] = bytes(20_000)
    piece = decode(bytes(data))
    assert "damaged" in piece.warnings[0]
    assert likeness(piece.samples[-RATE:], speak()[-RATE:]) > 0.99


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (bytes, "is empty"),
        (lambda: b"Dear reader, this is no recording.", "is not a whole WAV"),
        (lambda: np.random.default_rng(0).bytes(100_000), "is not a whole WAV"),
        (lambda: spoken()[:20], "is not a whole WAV"),
        (lambda: spoken(kind="m4a")[:5000], "is not a whole WAV"),
        (lambda: sound_file(speak(), "aiff", codec="pcm_s16be"), "is not a whole WAV"),
        (mute_video, "has no sound track"),
        (lambda: wav(b""), "nothing in it"),
        (lambda: wav(bytes(100), rate=1), "sample rate of 1 Hz"),
        (lambda: (data := wav(bytes(9000)))[:20] + b"\x99\x99" + data[22:], "codec that cannot be decoded"),
    ],
)
def test_what_is_no_recording_is_refused(make, problem):
    reason, message = refusal(make())
    assert reason is Reason.INVALID_AUDIO
    assert problem in message


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    class Sound(Handler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.reply(200, spoken(kind="mp3"))

    (tmp_path / "a.mp3").write_bytes(spoken(kind="mp3"))
    monkeypatch.chdir(tmp_path)
    with http_server(Sound) as server:
        url = f"http://127.0.0.1:{server.server_port}/a.mp3"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:4,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in hls, "ffconcat version 1.0\nfile a.mp3\n":
            assert refusal(playlist.encode())[0] is Reason.INVALID_AUDIO
        assert not server.seen


def test_the_limit_holds_with_and_without_a_declared_length():
    reason, message = refusal(sound_file(silence(30), "flac"), max_minutes=0.25)
    assert reason is Reason.LIMIT_EXCEEDED
    assert message == "audio has 0.5 minutes of sound, and the limit is 0.25 (--max-audio-minutes)."
    assert "over 0.25 minutes" in refusal(sound_file(silence(30), "webm", live="1"), max_minutes=0.25)[1]
    assert len(decode(sound_file(silence(15), "flac"), max_minutes=0.25).samples) == 15 * RATE


def test_levels_tell_silence_and_noise_from_speech():
    speech, noise = pcm(speak()), np.random.default_rng(0).normal(0, 500, 5 * RATE).astype(np.int16)
    assert leading_silence(np.concatenate([noise // 200 + 900, speech // 100 + 900])) == pytest.approx(
        5 * RATE, abs=3200
    )
    assert is_steady(noise)
    assert not is_steady(speech + noise[: len(speech)])
    noise[3 * RATE : 3 * RATE + RATE // 5] //= 10
    assert 3 * RATE < quietest_place(noise, RATE) < 3.2 * RATE
