"""Limits what shares a step, so that sequences meet their deadlines and the others still make progress."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from vinotap_service.engine.sequence import Sequence

# The most seconds that others' deadlines can hold back a decode, and a prefill.
_DECODE_PATIENCE, PROMPT_PATIENCE = 0.25, 2.0

Span = tuple[int, int]  # of one sequence in a step: the tokens that it has computed, and those that it computes


class Costs(Protocol):
    """Learns and predicts how many seconds a step, or encoding an image, takes."""

    def step(self, variant: str, spans: Iterable[Span]) -> float: ...

    def picture(self, tokens: int) -> float: ...

    def observe_step(self, variant: str, spans: list[Span], seconds: float) -> None: ...

    def observe_picture(self, tokens: int, seconds: float) -> None: ...


@dataclass(frozen=True, slots=True)
class _Deadline:
    holder: Sequence
    seconds: float  # until its next token is due
    own_step: float  # the seconds of the holder's own step
    strict: bool  # holds back decodes too, and not only prefills


class Pacer:
    """The deadlines of the running sequences' next tokens, at one moment."""

    def __init__(self, running: list[Sequence], costs: Costs | None, now: float) -> None:
        self._costs = costs
        self._now = now
        decodes = [(len(one.tokens), 1) for one in running if one.is_decoding]
        self._shared_step = cache(lambda variant: costs.step(variant, decodes) if costs else 0.0)
        self._deadlines = [deadline for one in running for deadline in self._deadlines_of(one)]

    def allows(self, sequence: Sequence, spans: list[Span], image_tokens: int = 0) -> bool:
        """Whether a step of these spans, the last of them the sequence's, meets the others' deadlines."""
        if not (self._costs and self._deadlines):
            return True
        if self._now - sequence.served_at > (_DECODE_PATIENCE if sequence.is_decoding else PROMPT_PATIENCE):
            return True
        variant = sequence.job.variant
        seconds = self._costs.step(variant, spans) + self._costs.picture(image_tokens)
        return all(
            seconds + (deadline.own_step if deadline.holder.job.variant != variant else 0) <= deadline.seconds
            for deadline in self._deadlines
            if _holds_back(deadline, sequence, self._now)
        )

    def _deadlines_of(self, sequence: Sequence) -> Iterable[_Deadline]:
        job = sequence.job
        if self._costs and sequence.is_decoding and job.token_seconds:
            own = self._costs.step(job.variant, [(len(sequence.tokens), 1)])
            if own <= job.token_seconds:  # else holding the others back would gain nothing
                yield _Deadline(sequence, sequence.served_at + job.token_seconds - self._now, own, strict=True)
        if sequence.is_decoding and job.due:
            shared = self._shared_step(job.variant)
            left = max(job.expected_tokens - sequence.generated - 1, 0)
            yield _Deadline(sequence, job.due - left * shared - self._now, shared, strict=False)


def is_favoured(sequence: Sequence) -> bool:
    return sequence.job.priority > 0 or (sequence.is_decoding and sequence.job.token_seconds is not None)


def can_wait(due: float | None, earlier: float, now: float) -> bool:
    """Whether a reply keeps half of its time if it waits for another to end. If not, both gain from one batch."""
    return due is None or due - earlier > earlier - now


def _holds_back(deadline: _Deadline, sequence: Sequence, now: float) -> bool:
    holder = deadline.holder.job
    if holder.priority != sequence.job.priority:
        return holder.priority > sequence.job.priority
    if is_favoured(sequence) or (sequence.is_decoding and not deadline.strict):
        return False
    if deadline.strict:  # an earlier deadline goes first
        return sequence.job.due is None or (holder.due or math.inf) <= sequence.job.due
    return can_wait(sequence.job.due, holder.due or math.inf, now)
