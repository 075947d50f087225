"""Transcribes a recording of any length, one window of up to 30 seconds at a time."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from dataclasses import dataclass, field, replace

from vinotap_service.engine.job import BULK
from vinotap_service.engine.transcription import Heard, WindowJob
from vinotap_service.errors import require_range
from vinotap_service.media.audio import RATE, Samples
from vinotap_service.media.audio_levels import is_steady, leading_silence, quietest_place
from vinotap_service.models.speech.features import WINDOW
from vinotap_service.models.speech.languages import NAMES
from vinotap_service.tasks.following import follow
from vinotap_service.tasks.model import Caller
from vinotap_service.tasks.transcribe.events import Event, Segment, TranscriptionDone, TranscriptionStarted
from vinotap_service.tasks.transcribe.meter import SpeechMeter
from vinotap_service.tasks.transcribe.model import SpeechModel
from vinotap_service.tasks.transcribe.recording import Recording
from vinotap_service.tasks.transcribe.seams import (
    Seam,
    Span,
    clear_pause,
    doubtful_pause,
    find_seam,
    moved_to_pause,
    trimmed,
)

_LEAD = RATE // 5  # of silence is left before a sound
_LONG_SILENCE = RATE  # Whisper cannot start a window's first segment any later
_EARLIEST_CUT = 24 * RATE  # of a window that has to be cut at a pause
_SHORTEST_TAIL = 2 * RATE  # after what the model took for the end, that is worth another window


@dataclass(frozen=True, slots=True)
class Request:
    audio: bytes
    language: str = ""
    prompt: str = ""
    translate: bool = False
    temperature: float = 0
    audio_field: str = "audio"  # errors name these two
    language_field: str = "language"
    priority: int = BULK  # of the windows after the first
    arrived: float = field(default_factory=time.monotonic)

    def check(self) -> None:
        """What needs no model."""
        require_range("temperature", self.temperature, 0, 1)


async def transcribe(request: Request, model: SpeechModel, caller: Caller) -> AsyncGenerator[Event, None]:
    """Yields TranscriptionStarted, each Segment and TranscriptionDone. Closing it stops the work."""
    listener = _Listener(request, model, caller)
    await model.warm_up()
    with closing(Recording(request.audio, request.audio_field, model.limits.max_audio_minutes, model.helpers)) as sound:
        await sound.peek(1)  # a file that cannot be read is refused before the first event
        if is_announced := bool(listener.language):
            yield listener.started()
        while len(await sound.peek(1)):
            for segment in await listener.next_window(sound):
                if not is_announced:
                    is_announced = True
                    yield listener.started()
                yield segment
        if not is_announced:
            yield listener.started()
        yield listener.done(sound)


class _Listener:
    def __init__(self, request: Request, model: SpeechModel, caller: Caller) -> None:
        self.language = model.language_code(request.language, request.language_field)
        self._request, self._model, self._caller = request, model, caller
        self._prompt, self._warnings = model.prompt_tokens(request.prompt)
        self._meter = SpeechMeter(model, caller, request.arrived)
        self._windows = self._segments = 0
        self._unrecognized = 0  # samples that are neither silence nor steady noise, and gave no text
        self._is_tail = False  # whether the model has taken the last segment for the end of the recording

    def started(self) -> TranscriptionStarted:
        return TranscriptionStarted(self._model.card.id, self.language, NAMES.get(self.language, ""))

    def done(self, sound: Recording) -> TranscriptionDone:
        warnings = [*self._warnings, *sound.warnings]
        if self._unrecognized:
            seconds = self._unrecognized / RATE
            warnings.append(
                f"{self._request.audio_field} has {seconds:.1f} s of sound in which no speech was made out."
            )
        return TranscriptionDone(sound.position / RATE, self._meter.completion_tokens, self._meter.finish(), warnings)

    async def next_window(self, sound: Recording) -> list[Segment]:
        """Moves on in the recording, and gives the segments of the part that it has passed."""
        ahead = await sound.peek(WINDOW + 1)
        samples, is_last, start = ahead[:WINDOW], len(ahead) <= WINDOW, sound.position
        # Whisper makes up words for silence, so it never gets any.
        if (silent := leading_silence(samples)) == len(ahead):
            heard, seam = None, Seam([], len(samples))
        elif silent > _LONG_SILENCE:
            heard, seam = None, Seam([], silent - _LEAD, claims_end=self._is_tail)
        else:
            cut = None if is_last else clear_pause(samples)
            heard, seam = await self._hear(samples[:cut], is_last or bool(cut))
        self._is_tail = is_last and seam.claims_end
        sound.advance(seam.resume)
        segments = [one for span in trimmed(seam.kept, samples) if heard and (one := self._segment(span, heard, start))]
        self._meter.heard(seam.resume / RATE, sum(len(segment.token_ids) for segment in segments))
        return segments

    async def _hear(self, samples: Samples, ends_in_pause: bool) -> tuple[Heard, Seam]:
        heard = await self._run(samples)
        if heard.doubts_speech and (heard.is_unlikely or self._is_tail or is_steady(samples)):
            resume = len(samples) if ends_in_pause else quietest_place(samples, _EARLIEST_CUT)
            self._unrecognized += 0 if is_steady(samples) else resume
            return heard, Seam([], resume)
        seam = find_seam(heard, self._model.tokenizer.tokens.first_timestamp, len(samples), ends_in_pause)
        # With no seam, one segment fills the window, and its last word may be cut.
        cut = doubtful_pause(seam, samples) if seam else quietest_place(samples, _EARLIEST_CUT)
        if seam and not cut:
            is_whole = ends_in_pause and seam.claims_end and len(samples) - seam.resume < _SHORTEST_TAIL
            return heard, replace(seam, resume=len(samples)) if is_whole else moved_to_pause(seam, samples)
        heard, seam = await self._hear(samples[:cut], ends_in_pause=True)
        return heard, replace(seam, claims_end=False)

    async def _run(self, samples: Samples) -> Heard:
        request, self._windows = self._request, self._windows + 1
        job = WindowJob(
            samples,
            self.language,
            self._prompt,
            request.translate,
            request.temperature,
            priority=request.priority if self._windows > 1 else 0,
            request_id=self._caller.request_id,
            tenant=self._caller.tenant,
        )
        async with aclosing(follow(job, self._model, self._meter, len(self._prompt))) as outputs:
            heard: Heard = await anext(outputs)
        return heard

    def _segment(self, span: Span, heard: Heard, window: int) -> Segment | None:
        if not (text := self._model.tokenizer.decode(span.tokens)).strip():
            return None
        self.language, self._segments = heard.language, self._segments + 1
        return Segment(
            index=self._segments - 1,
            start_seconds=(window + span.start) / RATE,
            end_seconds=(window + span.end) / RATE,
            text=text,
            token_ids=span.tokens,
            window_seconds=window / RATE,
            temperature=heard.temperature,
            average_logprob=heard.average_logprob,
            compression_ratio=heard.compression_ratio,
            no_speech_probability=heard.no_speech_probability,
        )
