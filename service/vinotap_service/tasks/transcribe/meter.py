"""Measures one transcription, whose tokens arrive a window at a time."""

import time
from dataclasses import replace

from vinotap_service.chat.reply.events import Timing
from vinotap_service.tasks.meter import Meter


class SpeechMeter(Meter):
    def queued(self) -> None:
        if self._started is None:  # as for other calls, the wait is that for the first step
            super().queued()

    def heard(self, seconds: float, tokens: int) -> None:
        if tokens and not self.completion_tokens:
            self._first_token_at = time.monotonic()
            self._metrics.first_token.labels(self._model).observe(self._first_token_at - self._arrived)
        self.completion_tokens += tokens
        self._generated.inc(tokens)
        self._account.spend(generated_tokens=tokens)
        self._metrics.audio_seconds.labels(self._model).inc(seconds)

    def timing(self) -> Timing:
        working = time.monotonic() - (self._started or self._arrived)
        return replace(super().timing(), tokens_per_second=self.completion_tokens / working)
