"""Speech made with espeak-ng, and sound files made with PyAV. Samples are mono float32 at `RATE`."""

import functools
import io
import itertools
import random
import re
import subprocess

import av
import numpy as np

from tests.support.needs import program

SPEECH_MODEL = "openai/whisper-tiny"
RATE = 16000
SENTENCE = "Hello, my name is Anna and I live in a small house."  # whisper-tiny gets every word of it

# By a file's ending: FFmpeg's container and codec.
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "flac": ("flac", "flac"),
    "webm": ("webm", "libopus"),
}


@functools.cache
def speak(text=SENTENCE, voice="en-us", words_a_minute=150):
    command = [program("espeak-ng"), "-v", voice, "-s", str(words_a_minute), "--stdin", "--stdout"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(wav)) as file:
        frames = [out for frame in (*file.decode(audio=0), None) for out in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    samples.flags.writeable = False
    return samples


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def sound_file(samples, kind="wav", rate=RATE, layout="mono", codec=None, **options):
    """The bytes of a file. Opus takes only the rates 8000, 12000, 16000, 24000 and 48000."""
    container, usual_codec = FORMATS.get(kind, (kind, None))
    with av.open(data := io.BytesIO(), "w", container, options) as file:
        stream = file.add_stream(codec or usual_codec, rate, layout=layout)
        for start in range(0, len(samples), RATE):
            frame = av.AudioFrame.from_ndarray(np.array(samples[None, start : start + RATE]), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return data.getvalue()


def spoken(text=SENTENCE, kind="wav", voice="en-us"):
    return sound_file(speak(text, voice), kind)


def mute_video():
    """An MP4 file with pictures and no sound track."""
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("mpeg4", 5, width=32, height=32)
        for _ in range(5):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        file.mux(stream.encode(None))
    return data.getvalue()


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(said, heard):
    """Substitutions, deletions and insertions over the words said. Case and punctuation do not count."""
    said, heard = words(said), words(heard)
    distances = list(range(len(heard) + 1))
    for row, word in enumerate(said, 1):
        above, distances = distances, [row]
        for column, other in enumerate(heard):
            distances.append(min(above[column] + (word != other), above[column + 1] + 1, distances[-1] + 1))
    return distances[-1] / len(said)


_WHO = (
    "my brother, the old doctor, the young teacher, the manager, the little girl, his father, the president, "
    "the American student, the police officer, my best friend, the famous singer, the captain, your sister"
)
_DID = (
    "opened the window, wrote a long letter, was looking for a new house, found some money, told a beautiful story, "
    "asked an important question, cleaned the kitchen, was playing the piano, made a cup of coffee, "
    "listened to the radio, finished the last chapter, answered the telephone, was reading a newspaper, "
    "painted a picture of the mountains, forgot the address, started a small business, watched television"
)
_WHEN = (
    "on Monday morning, after the meeting, before the storm, in the middle of the night, last summer, "
    "while everybody was sleeping, because there was nothing else to do, at the university, during the winter, "
    "on the way to the station, for the first time"
)


def story(seconds, seed=0, pause=0.3):
    """Sentences that all differ, up to about this length: the samples, and each sentence with its start and end."""
    lists = [random.Random(seed).sample(items := one.split(", "), len(items)) for one in (_WHO, _DID, _WHEN)]
    parts, sentences, at = [], [], 0
    for phrases in zip(*map(itertools.cycle, lists), strict=True):  # the lists' lengths are primes
        text = " ".join(phrases) + "."
        samples = np.trim_zeros(speak.__wrapped__(text, "en-gb", 140))
        parts += [samples, silence(pause)]
        sentences.append((text, at, at + len(samples) / RATE))
        if (at := at + len(samples) / RATE + pause) >= seconds:
            break
    return np.concatenate(parts), sentences
