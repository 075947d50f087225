"""The events of a transcription. Each mirrors a message in transcription.proto."""

from dataclasses import dataclass

from vinotap_service.chat.reply.events import Timing


@dataclass(frozen=True, slots=True)
class TranscriptionStarted:
    model: str
    language: str
    language_name: str


@dataclass(frozen=True, slots=True)
class Segment:
    index: int
    start_seconds: float
    end_seconds: float
    text: str
    token_ids: list[int]
    window_seconds: float
    temperature: float
    average_logprob: float
    compression_ratio: float
    no_speech_probability: float


@dataclass(frozen=True, slots=True)
class TranscriptionDone:
    duration_seconds: float
    completion_tokens: int
    timing: Timing
    warnings: list[str]


Event = TranscriptionStarted | Segment | TranscriptionDone
