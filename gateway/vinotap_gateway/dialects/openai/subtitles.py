"""A transcript's segments as SubRip or WebVTT subtitles."""

import html
import re
from collections.abc import Iterator, Sequence

from vinotap.v1.transcription_pb2 import Segment

# SubRip has no escapes. An invisible word joiner keeps a player from reading a tag, an override or a cue's times.
_SRT_MARKUP = re.compile(r"<|\{(?=\\)|--(?=>)")


def as_srt(segments: Sequence[Segment]) -> str:
    cues = ((times, _SRT_MARKUP.sub("\\g<0>\u2060", text)) for times, text in _cues(segments, ","))
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))


def as_vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: Sequence[Segment], point: str) -> Iterator[tuple[str, str]]:
    """Each text is put on one line, since an empty line would end its cue."""
    for segment in segments:
        if text := " ".join(segment.text.split()):
            yield f"{_clock(segment.start_seconds, point)} --> {_clock(segment.end_seconds, point)}", text


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
