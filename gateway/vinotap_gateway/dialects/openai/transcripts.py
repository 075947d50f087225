"""OpenAI's transcriptions and translations: the form, its gRPC request, and the reply in each format."""

import json
import math
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import Response
from pydantic import ConfigDict

from vinotap.v1 import transcription_pb2 as pb
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import ApiError, Json, in_terms_of
from vinotap_gateway.core.replies import WARNINGS_HEADER, task_measurements
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.openai import subtitles

Events = AsyncGenerator[pb.TranscribeResponse, None]

_OUR_NAMES = {"audio": "file"}
# Each is listed with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()),
    **dict.fromkeys(("word_timestamps", "diarize"), ("false", "False")),
    "to_language": (),
}
_FRAMES_A_SECOND = 100  # the unit of `seek`


class AudioForm(Body):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    file: bytes
    model: str = ""
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False

    def to_proto(self) -> pb.TranscribeRequest:
        """Moves the file into the request, so that a long transcription does not hold it twice."""
        refuse_unsupported(self, _UNSUPPORTED)
        if "word" in self.timestamp_granularities:
            message = 'timestamp_granularities "word" is not supported by this server, which times segments.'
            raise ApiError(400, "unsupported", message, "timestamp_granularities")
        if self.stream and self.response_format in ("srt", "vtt"):
            message = f"response_format {self.response_format} cannot be streamed. A stream's events have the times."
            raise ApiError(400, "unsupported", message, "stream")
        audio, self.file = self.file, b""
        return pb.TranscribeRequest(
            audio=audio, **self.model_dump(include={"model", "language", "prompt", "temperature"})
        )


async def transcript_chunks(events: Events) -> AsyncGenerator[Json | None, None]:
    with in_terms_of(_OUR_NAMES):
        async with aclosing(events):
            started, texts = (await anext(events)).started, list[str]()
            yield None
            async for event in events:
                if event.HasField("segment"):
                    segment = event.segment
                    texts.append(segment.text if texts else segment.text.lstrip())
                    place = {"segment_id": str(segment.index), **_times(segment)}
                    yield {"type": "transcript.text.delta", "delta": texts[-1], **place}
                elif event.HasField("done"):
                    yield {
                        "type": "transcript.text.done",
                        "text": "".join(texts),
                        "vinotap": _facts(started, event.done),
                    }


async def whole_transcript(events: Events, form: AudioForm, is_translation: bool) -> Response:
    with in_terms_of(_OUR_NAMES):
        async with aclosing(events):
            received = [event async for event in events]
    started, done = received[0].started, next(event.done for event in received if event.HasField("done"))
    segments = [event.segment for event in received if event.HasField("segment")]
    text, facts = "".join(segment.text for segment in segments).lstrip(), _facts(started, done)
    # These formats have no room for a warning. As JSON it is ASCII on one line.
    headers = {WARNINGS_HEADER: json.dumps(facts["warnings"])} if "warnings" in facts else {}
    match form.response_format:
        case "text":
            return Response(text + "\n", media_type="text/plain", headers=headers)
        case "srt":
            return Response(subtitles.as_srt(segments), media_type="text/plain", headers=headers)
        case "vtt":
            return Response(subtitles.as_vtt(segments), media_type="text/vtt", headers=headers)
    reply: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(done.duration_seconds)}}
    if form.response_format == "verbose_json":
        reply["task"] = "translate" if is_translation else "transcribe"
        reply["language"] = "english" if is_translation else started.language_name  # that of the text
        reply["duration"] = round(done.duration_seconds, 3)
    if form.response_format == "verbose_json" or form.timestamp_granularities:
        reply["segments"] = (_described(segment) for segment in segments)
    return await whole(lambda: {**reply, "vinotap": facts}, sum(one.ByteSize() for one in segments), can_stream=True)


def _facts(started: pb.TranscriptionStarted, done: pb.TranscriptionDone) -> Json:
    facts = {"model": started.model, "language": started.language or None, "duration": round(done.duration_seconds, 3)}
    return facts | task_measurements(done.timing, [re.sub("^audio ", "file ", one) for one in done.warnings])


def _times(segment: pb.Segment) -> Json:
    return {"start": round(segment.start_seconds, 3), "end": round(segment.end_seconds, 3)}


def _described(segment: pb.Segment) -> Json:
    return {
        "id": segment.index,
        "seek": round(_FRAMES_A_SECOND * segment.window_seconds),
        **_times(segment),
        "text": segment.text,
        "tokens": list(segment.token_ids),
        "temperature": segment.temperature,
        "avg_logprob": segment.average_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    }
