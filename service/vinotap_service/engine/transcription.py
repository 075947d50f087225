"""The engine of a speech model. A job is one window of up to 30 seconds, and tenants take turns by the window.

A recording submits its next window when the last has ended, so a tenant's recordings take turns too.
"""

import time
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.job import BaseJob, Failed, Finished, Output, Started
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.stepper import Load, Updates
from vinotap_service.engine.tenant_turns import TenantTurns
from vinotap_service.engine.transcription_rules import SpeechTokens, allowed_logprobs

Result = TypeVar("Result")
Stepped = Generator[None, None, Result]  # work that yields wherever a step may end

FEED_TOKENS = 32  # of a prompt, in one step

# The thresholds and temperatures are those of the Whisper paper.
_RETRY_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
_REPETITIVE, _UNLIKELY, _NO_SPEECH = 2.4, -1.0, 0.6
_LOOPING = 2 * _REPETITIVE  # a compression ratio at which an attempt is given up before its end


class SpeechRunner(Protocol):
    context_length: int

    def listen(self, samples: NDArray[np.int16]) -> Iterator[None]:
        """Encodes a window, in place of the last one. It yields after each piece of the work."""

    def feed(self, tokens: list[int], position: int) -> Floats:
        """The logits after `tokens`, until the next call. `position` is 0, or where the last call ended."""


@dataclass(frozen=True, slots=True, eq=False)
class WindowJob(BaseJob):
    samples: NDArray[np.int16]
    language: str  # a code, or "" to detect it
    prompt: list[int]
    translate: bool
    temperature: float  # at 0, a bad result is tried again at higher ones


@dataclass(frozen=True, slots=True)
class Heard:
    """A job's one Output."""

    tokens: list[int]  # text and timestamps
    is_complete: bool  # whether the model ended it
    language: str
    temperature: float
    average_logprob: float
    compression_ratio: float
    no_speech_probability: float

    @property
    def doubts_speech(self) -> bool:
        return self.no_speech_probability > _NO_SPEECH

    @property
    def is_unlikely(self) -> bool:
        return self.average_logprob < _UNLIKELY

    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > _REPETITIVE


class TranscriptionEngine:
    """A step is one layer of the encoder, or one token."""

    def __init__(self, runner: SpeechRunner, tokens: SpeechTokens, token_bytes: list[bytes]) -> None:
        self._runner, self._tokens, self._token_bytes = runner, tokens, token_bytes
        self._queue: dict[WindowJob, Stepped[Heard]] = {}
        self._running: WindowJob | None = None
        self._turns = TenantTurns()

    @property
    def idle(self) -> bool:
        return not self._queue

    def load(self) -> Load:
        return Load({self._running: 0} if self._running in self._queue else {})

    def submit(self, job: WindowJob) -> None:
        self._queue[job] = self._hear(job)

    def cancel(self, job: WindowJob) -> None:
        self._queue.pop(job, None)

    def set_paused(self, job: WindowJob, paused: bool) -> None:
        """A job has three updates, so its reader is never far behind."""

    def step(self) -> Updates:
        if (job := self._running) is None or job not in self._queue:
            self._running = job = min(self._queue, key=self._turns.place)
            self._turns.take(job, self._queue)
            return [(job, Started(0, time.monotonic()))]
        try:
            next(self._queue[job])
        except StopIteration as end:
            self.cancel(job)
            return [(job, Output(end.value)), (job, Finished())]
        except Exception as error:  # the next window starts afresh, so only this one fails
            self.cancel(job)
            return [(job, Failed(error))]
        return []

    def _hear(self, job: WindowJob) -> Stepped[Heard]:
        yield from self._runner.listen(job.samples)
        # What would follow the start token tells the language, and whether there is speech at all.
        logits, languages = self._runner.feed([self._tokens.start], 0), self._tokens.languages
        language = job.language or max(languages, key=lambda code: logits[languages[code]], default="en")
        weights = np.exp(logits - logits.max())
        no_speech = float(weights[self._tokens.no_speech] / weights.sum())
        prefix, attempts = self._tokens.prefix(job.prompt, language, job.translate), list[Heard]()
        for temperature in [job.temperature] if job.temperature else [0, *_RETRY_TEMPERATURES]:
            is_start_fed = not attempts and prefix[0] == self._tokens.start and len(prefix) > 1
            written, is_complete, logprob = yield from self._write(prefix, int(is_start_fed), temperature)
            heard = Heard(written, is_complete, language, temperature, logprob, self._compression(written), no_speech)
            if heard.doubts_speech if heard.is_unlikely else not heard.is_repetitive:
                return heard
            attempts.append(heard)
        return max(attempts, key=lambda one: (not one.is_repetitive, one.average_logprob))

    def _write(self, prefix: list[int], fed: int, temperature: float) -> Stepped[tuple[list[int], bool, float]]:
        """Gives the tokens, whether the model ended them, and their mean log probability."""
        for position in range(fed, len(prefix), FEED_TOKENS):
            yield
            logits = self._runner.feed(prefix[position : position + FEED_TOKENS], position)
        written, total = list[int](), 0.0
        random = np.random.default_rng(round(100 * temperature))  # so that a recording always gives the same text
        while True:
            logprobs = allowed_logprobs(logits, written, self._tokens)
            # Gumbel noise makes the largest score a sample.
            scores = logprobs + temperature * random.gumbel(size=len(logprobs)) if temperature else logprobs
            total += float(logprobs[token := int(scores.argmax())])
            if not np.isfinite(total):
                raise ArithmeticError("the model's logits are not finite")
            if token == self._tokens.end:
                return written, True, total / (len(written) + 1)
            written.append(token)
            is_looping = len(written) % 16 == 0 and self._compression(written) > _LOOPING
            if is_looping or len(prefix) + len(written) >= self._runner.context_length:
                return written, False, total / len(written)
            yield
            logits = self._runner.feed([token], len(prefix) + len(written) - 1)

    def _compression(self, written: list[int]) -> float:
        text = b"".join(self._token_bytes[token] for token in written if token < self._tokens.end).strip()
        return len(text) / len(zlib.compress(text))
