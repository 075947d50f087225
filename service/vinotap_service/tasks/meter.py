"""Measures one request."""

import time

from vinotap_service.chat.reply.events import Done, Timing, Usage
from vinotap_service.engine.job import Started, Token
from vinotap_service.tasks.metrics import RecentReply
from vinotap_service.tasks.model import Caller, TaskModel


class Meter:
    """Counts into the service's metrics as the work happens, so that a cancelled request counts too."""

    def __init__(self, model: TaskModel, caller: Caller, arrived: float) -> None:
        self.request_id = caller.request_id
        self.tenant = caller.tenant
        self.completion_tokens = 0
        self.token_latency = 0.0  # of the latest token
        self._metrics, self._model = model.metrics, model.card.id
        self._account = self._metrics.accounts[caller.tenant]
        self._per_token = self._metrics.per_token.labels(self._model)
        self._generated = self._metrics.generated_tokens.labels(self._model)
        self._arrived = self._queued = arrived
        self._loading = time.monotonic() - arrived if model.loaded_at > arrived else 0.0
        self._started: float | None = None
        self._prompt_tokens = self._cached_tokens = 0
        self._first_token_at = self._last_token_at = 0.0
        self._later_tokens = 0
        self._previous: dict[int, float] = {}  # when each choice got its latest token

    def queued(self) -> None:
        self._queued = time.monotonic()

    def started(self, update: Started, prompt_tokens: int) -> None:
        if self._started is None:
            self._started = update.at
            self._metrics.queue_wait.labels(self._model).observe(update.at - self._queued)
        self._prompt_tokens += prompt_tokens
        self._account.spend(prompt_tokens=prompt_tokens)
        self._cached_tokens += update.cached_tokens
        self._metrics.prompt_tokens.labels(self._model).inc(prompt_tokens)
        self._metrics.cached_tokens.labels(self._model).inc(update.cached_tokens)

    def token(self, update: Token, choice: int) -> None:
        if not self.completion_tokens:
            self._first_token_at = update.at
            self._metrics.first_token.labels(self._model).observe(update.at - self._arrived)
        if choice in self._previous:
            self._per_token.observe(update.at - self._previous[choice])
        self.token_latency = update.at - self._previous.get(choice, self._arrived)
        self._later_tokens += update.at > self._first_token_at
        self._previous[choice] = self._last_token_at = update.at
        self.completion_tokens += 1
        self._generated.inc()
        self._account.spend(generated_tokens=1)

    def usage(self, reasoning_tokens: int) -> Usage:
        return Usage(self._prompt_tokens, self._cached_tokens, self.completion_tokens, reasoning_tokens)

    def timing(self) -> Timing:
        now, decoding = time.monotonic(), self._last_token_at - self._first_token_at
        return Timing(
            queue_ms=1000 * ((self._started or now) - self._queued),
            ttft_ms=1000 * ((self._first_token_at or now) - self._arrived),
            total_ms=1000 * (now - self._arrived),
            tokens_per_second=self._later_tokens / decoding if decoding else 0.0,
            load_ms=1000 * self._loading,
        )

    def finish(self) -> Timing:
        timing = self.timing()
        self._metrics.total.labels(self._model).observe(timing.total_ms / 1000)
        return timing

    def done(self, reasoning_tokens: int) -> Done:
        """The end of a generated reply."""
        self._metrics.recent.append(timing := self.finish())
        cached_share = self._cached_tokens / max(self._prompt_tokens, 1)
        self._metrics.replies[self._model].append(RecentReply(time.monotonic(), timing, cached_share))
        return Done(self.usage(reasoning_tokens), timing)
