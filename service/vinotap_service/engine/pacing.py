"""Decides who shares a step, so that sequences with a promise keep it and the others still move."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from vinotap_service.engine.sequence import Sequence

# The longest that a promise can keep a stream, or a prompt, out of the steps.
_STREAM_PATIENCE, PROMPT_PATIENCE = 0.25, 2.0

Span = tuple[int, int]  # of one sequence in a step: the tokens that it has computed, and those that it computes


class Costs(Protocol):
    """Learns and predicts seconds."""

    def step(self, variant: str, spans: Iterable[Span]) -> float: ...

    def picture(self, tokens: int) -> float: ...

    def observe_step(self, variant: str, spans: list[Span], seconds: float) -> None: ...

    def observe_picture(self, tokens: int, seconds: float) -> None: ...


@dataclass(frozen=True, slots=True)
class _Promise:
    holder: Sequence
    seconds: float  # until its next token is due
    own_step: float
    strict: bool  # binds other streams too, and not only prompts


class Pace:
    """The promises of the running sequences, at one moment."""

    def __init__(self, running: list[Sequence], costs: Costs | None, now: float) -> None:
        self._costs = costs
        self._now = now
        self._promises = [promise for one in running for promise in self._promises_of(one, running)]

    def allows(self, sequence: Sequence, spans: list[Span], picture_tokens: int = 0) -> bool:
        """Whether a step of these spans, the last of them the sequence's, keeps the promises made to others."""
        if not (self._costs and self._promises):
            return True
        if self._now - sequence.served_at > (_STREAM_PATIENCE if sequence.streaming else PROMPT_PATIENCE):
            return True
        variant = sequence.job.variant
        seconds = self._costs.step(variant, spans) + self._costs.picture(picture_tokens)
        return all(
            seconds + (promise.own_step if promise.holder.job.variant != variant else 0) <= promise.seconds
            for promise in self._promises
            if _binds(promise, sequence)
        )

    def _promises_of(self, sequence: Sequence, running: list[Sequence]) -> Iterable[_Promise]:
        job = sequence.job
        if job.priority > 0:
            yield _Promise(sequence, 0, 0, strict=True)
        if self._costs and sequence.streaming and job.token_seconds:
            own = self._costs.step(job.variant, [(len(sequence.tokens), 1)])
            if own <= job.token_seconds:  # else holding the others back would gain nothing
                yield _Promise(sequence, sequence.served_at + job.token_seconds - self._now, own, strict=True)
        if self._costs and sequence.streaming and job.due:
            shared = self._costs.step(job.variant, [(len(one.tokens), 1) for one in running if one.streaming])
            left = max(job.expected_tokens - sequence.generated - 1, 0)
            yield _Promise(sequence, job.due - left * shared - self._now, shared, strict=False)


def is_favoured(sequence: Sequence) -> bool:
    return sequence.job.priority > 0 or (sequence.streaming and sequence.job.token_seconds is not None)


def _binds(promise: _Promise, sequence: Sequence) -> bool:
    holder = promise.holder.job
    if holder.priority != sequence.job.priority:
        return holder.priority > sequence.job.priority
    if is_favoured(sequence) or (sequence.streaming and not promise.strict):
        return False
    # An earlier deadline goes first.
    return sequence.job.due is None or (holder.due or math.inf) <= sequence.job.due
