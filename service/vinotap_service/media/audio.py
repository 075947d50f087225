"""Decodes a sound file piece by piece, into the 16-bit mono samples at 16 kHz that Whisper takes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vinotap_service import installation
from vinotap_service.errors import Reason, RequestError, over_limit

if TYPE_CHECKING:
    import av

Samples = NDArray[np.int16]

RATE = 16_000
NO_SAMPLES: Samples = np.zeros(0, np.int16)

_OPTIONS = {
    # FFmpeg knows hundreds of formats, and some of them, such as playlists, name other files or URLs to open.
    "format_whitelist": "wav,mp3,mov,ogg,flac,matroska",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # opening a file would otherwise decode a frame of its video or cover
}
_RATES = range(1000, 1_536_001)  # far outside these, resampling one frame takes gigabytes
_MOST_SKIPPED = 600 * RATE  # in one call, so that it ends well within --prepare-timeout
_SLACK_SECONDS = 0.5  # codecs pad, so a header's length is not exact
_UNKNOWN_WAV_SIZE = 0x7FFF_0000  # programs that write to a pipe declare this size or more


@dataclass(frozen=True, slots=True)
class Piece:
    samples: Samples
    is_last: bool = False
    warnings: tuple[str, ...] = ()  # only the last piece has any


def import_decoders() -> None:
    """PyAV is imported only where recordings are decoded."""
    if installation.has_extra("audio"):
        import av  # noqa: F401


class AudioReader:
    """Reads forwards only. It holds the file, but no more samples than were asked for."""

    def __init__(self, data: bytes, field: str, max_minutes: float) -> None:
        if not installation.has_extra("audio"):
            problem = f"{field} is a recording, which this server cannot decode until the operator installs"
            raise RequestError(Reason.UNSUPPORTED, f"{problem} {installation.advice('audio')}.", field)
        self._data, self._field, self._max_minutes = data, field, max_minutes
        self._frames = self._decode()
        self._held, self._position = NO_SAMPLES, 0  # decoded samples, and where the first of them lies
        self._declared_seconds = 0.0
        self._bad_packets = 0
        self._is_cut_off = False

    def read(self, start: int, count: int) -> Piece | None:
        """None means "ask again": another helper has read the earlier pieces, and this one is still catching up."""
        if start - self._position > _MOST_SKIPPED:
            self._skip(_MOST_SKIPPED)
            return None
        self._skip(start - self._position)
        samples = self._take(count)
        if self._position > self._max_minutes * 60 * RATE:
            raise self._too_long(f"over {self._max_minutes:g}")
        if len(samples) == count:
            return Piece(samples)
        if not self._position:
            raise self._invalid("has a sound track with nothing in it that can be decoded")
        return Piece(samples, True, self._warnings())

    def _skip(self, count: int) -> None:
        for done in range(0, count, 10 * RATE):
            self._take(min(10 * RATE, count - done))

    def _take(self, count: int) -> Samples:
        parts, size = [self._held], len(self._held)
        while size < count and (frame := next(self._frames, None)) is not None:
            parts.append(frame)
            size += len(frame)
        samples = np.concatenate(parts)
        self._held, self._position = samples[count:].copy(), self._position + min(size, count)
        return samples[:count]

    def _decode(self) -> Iterator[Samples]:
        import av

        with self._open() as file:
            resampler, kind = av.AudioResampler(), None
            try:
                for frame in self._frames_of(file):
                    # Files that were joined end to end may change their format midway.
                    if kind != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
                        if frame.sample_rate not in _RATES:
                            raise self._invalid(f"has a sample rate of {frame.sample_rate} Hz, which no recording has")
                        yield from _resample(resampler, None)
                        resampler = av.AudioResampler("s16", rate=RATE)
                    yield from _resample(resampler, frame)
                yield from _resample(resampler, None)
            except (av.FFmpegError, ValueError) as error:
                raise self._invalid(f"cannot be resampled: {error}") from None

    def _open(self) -> "av.container.InputContainer":
        import av

        if not self._data:
            raise self._invalid("is empty")
        try:
            return av.open(io.BytesIO(self._data), "r", options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, ValueError, OverflowError):  # the last two come from seeking outside the bytes
            raise self._invalid("is not a whole WAV, MP3, M4A, Ogg, FLAC or WebM file") from None

    def _frames_of(self, file: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
        """Goes on past a damaged packet, as a player does."""
        import av

        if not file.streams.audio:
            raise self._invalid("has no sound track")
        if (track := file.streams.audio[0]).codec_context is None:
            raise self._invalid("has a sound track in a codec that cannot be decoded")
        try:
            for index, packet in enumerate(file.demux(track)):
                if not index:
                    self._read_length(file, track, packet.pos or 0)
                try:
                    yield from track.decode(packet)
                except av.FFmpegError:
                    self._bad_packets += 1
        except (av.FFmpegError, ValueError, OverflowError):
            self._is_cut_off = True

    def _read_length(self, file: "av.container.InputContainer", track: "av.AudioStream", first_packet: int) -> None:
        """What the file says of its own length, to refuse it early or to find that its end is missing."""
        data, kind = self._data, file.format.name
        if kind == "wav":
            size = int.from_bytes(data[4:8], "little")
            self._is_cut_off = data.startswith(b"RIFF") and len(data) < size < _UNKNOWN_WAV_SIZE
        elif kind == "ogg":  # the last page has a flag
            self._is_cut_off = not int.from_bytes(data[data.rfind(b"OggS\0") + 5 :][:1]) & 4
        elif kind == "mp3":  # without one of these headers, FFmpeg only guesses the length
            head = data[max(0, first_packet - 2048) : first_packet]
            if not any(tag in head for tag in (b"Xing", b"Info", b"VBRI")):
                return
        if track.duration and track.time_base:
            self._declared_seconds = float(track.duration * track.time_base)
        elif len(file.streams) == 1:  # else it may be a longer video's
            self._declared_seconds = (file.duration or 0) / 1e6
        if self._declared_seconds - _SLACK_SECONDS > 60 * self._max_minutes:
            raise self._too_long(f"{self._declared_seconds / 60:.4g}")

    def _warnings(self) -> tuple[str, ...]:
        seconds = self._position / RATE
        if self._is_cut_off or seconds < self._declared_seconds - _SLACK_SECONDS:
            return (f"{self._field} is cut off or damaged. The {seconds:.1f} s that can be read were transcribed.",)
        if self._bad_packets:
            return (f"{self._field} is damaged. {self._bad_packets} of its packets could not be decoded.",)
        return ()

    def _too_long(self, minutes: str) -> RequestError:
        return over_limit(self._field, f"{minutes} minutes of sound", self._max_minutes, "--max-audio-minutes")

    def _invalid(self, problem: str) -> RequestError:
        return RequestError(Reason.INVALID_AUDIO, f"{self._field} {problem}.", self._field)


def _resample(resampler: "av.AudioResampler", frame: "av.AudioFrame | None") -> list[Samples]:
    """Also averages the channels. FFmpeg's own mix drops what it takes for a subwoofer, and fails on some counts."""
    frames = (one.to_ndarray().reshape(one.samples, -1) for one in resampler.resample(frame))
    return [one.mean(axis=1, dtype=np.float32).round().astype(np.int16) for one in frames]
