"""Decides which tokens each step computes, and who holds the cache's blocks."""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from vinotap_service.engine.job import Tile
from vinotap_service.engine.pacing import Costs, Pace, Span, is_favoured
from vinotap_service.engine.sequence import Sequence
from vinotap_service.engine.speculation import Drafter, Guess

# A job with no deadline queues as if it had this one, so that a flow of urgent ones cannot starve it.
QUEUE_PATIENCE_SECONDS = 30
_DOUBLING_DEPTH = 1400  # the position at which attention costs as much as the rest, measured on a small Llama


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    step_tokens: int = 256
    max_sequences: int = 64
    turn_tokens: int = 256  # the least that a sequence may generate before it yields to those who wait
    speculation: bool = True


@dataclass(frozen=True, slots=True)
class Slice:
    """The positions of a sequence that one step computes."""

    sequence: Sequence
    start: int
    end: int
    logit_rows: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `end` on
    branches: tuple[int, ...] = ()  # tokens to try at `end`, each apart from the others


class Scheduler:
    """A running sequence holds blocks for all the tokens that it has, and a waiting one holds none.

    The lists are in order of priority and deadline. The first running sequence is never preempted to let another grow,
    and a sequence yields its turn only after generating, so every sequence makes progress.
    """

    def __init__(self, config: SchedulerConfig, is_encoded: Callable[[bytes, Tile], bool], costs: Costs | None) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.paused: list[Sequence] = []  # their readers are behind; they hold no blocks either
        self.preemptions = 0
        self._costs = costs
        self._config = config
        self._is_encoded = is_encoded
        self._tickets = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.served_at = now = time.monotonic()
        queue_by = math.inf if sequence.replying else sequence.job.queue_by  # one that yields goes to the very back
        sequence.place = min(queue_by, now + QUEUE_PATIENCE_SECONDS), next(self._tickets)
        _insert(self.waiting, sequence)

    def add_fork(self, parent: Sequence, child: Sequence) -> None:
        """Runs `child` on its parent's state, or, when there is no room, queues it to compute its own."""
        child.place, child.turn_ends_at, child.served_at = parent.place, parent.turn_ends_at, parent.served_at
        _insert(self.waiting, child)  # first, so that it can be removed if the copy fails
        if len(self.running) < self._config.max_sequences and parent.cache.fork(child.cache):
            self.waiting.remove(child)
            _insert(self.running, child)

    def remove(self, sequence: Sequence) -> None:
        next(queue for queue in (self.running, self.waiting, self.paused) if sequence in queue).remove(sequence)
        sequence.cache.release()

    def set_paused(self, sequence: Sequence, paused: bool) -> None:
        if paused != (sequence in self.paused):
            self.remove(sequence)
            _insert(self.paused if paused else self.waiting, sequence)

    def plan(self) -> list[Slice]:
        """Variants cannot share a step, so they take turns."""
        self._grow()
        self._admit()
        pace, last_turns = Pace(self.running, self._costs, time.monotonic()), dict[str, float]()
        for sequence in self.running:
            last_turns[sequence.job.variant] = max(last_turns.get(sequence.job.variant, 0), sequence.served_at)
        plans = (self._fill(variant, pace) for variant in sorted(last_turns, key=last_turns.__getitem__))
        # Promises can bind each other in a ring, and then the step goes ahead without them.
        return next(filter(None, plans), None) or (
            self._fill(self.running[0].job.variant, Pace([], None, 0)) if self.running else []
        )

    def _fill(self, variant: str, pace: Pace) -> list[Slice]:
        """Spends one step's token budget: on generating sequences first, then on prompts."""
        slices, spans, any_stream = [], list[Span](), any(sequence.streaming for sequence in self.running)
        tokens_left, may_encode = self._config.step_tokens, True
        for sequence in sorted(self.running, key=lambda one: (not is_favoured(one), one.gap > 1)):
            if tokens_left <= 0 or sequence.job.variant != variant:
                continue
            start = sequence.cache.computed
            if sequence.crossroads and not sequence.gap:
                branches = tuple(sequence.crossroads.branches[:tokens_left])
                if pace.allows(sequence, spans + [(start, 1)] * len(branches)):
                    slices.append(Slice(sequence, start, start, 0, branches=branches))
                    spans, tokens_left = spans + [(start, 1)] * len(branches), tokens_left - len(branches)
                continue
            # Deep in a prompt each token costs more, and streams should wait no longer for that.
            affordable = math.ceil(tokens_left / (1 + start / _DOUBLING_DEPTH)) if any_stream else tokens_left
            for length in _halvings(min(sequence.gap, affordable)):
                end, picture_tokens = self._cut(sequence, start + length, may_encode)
                if end > start and pace.allows(sequence, [*spans, (start, end - start)], picture_tokens):
                    slices.append(Slice(sequence, start, end, max(0, end - max(start, sequence.first_wanted))))
                    spans.append((start, end - start))
                    tokens_left, may_encode = tokens_left - (end - start), may_encode and not picture_tokens
                    break
        return slices

    def add_drafts(self, slices: list[Slice], drafter: Drafter) -> list[Slice]:
        """Spends what a step has to spare on guesses. They take free blocks only, and never delay a prompt."""
        if not (self._config.speculation and not self.waiting and drafter.suits(len(slices)) and only_decodes(slices)):
            return slices
        # One sequence's guesses would take time from another's latency target.
        crowded = len(slices) > 1 and any(piece.sequence.job.token_seconds for piece in slices)
        guesses = [Guess() if crowded or one.sequence.job.decoding else one.sequence.lookup.guess() for one in slices]
        lengths = drafter.lengths(guesses, self._config.step_tokens - len(slices))
        drafted = []
        for piece, guess, length in zip(slices, guesses, lengths, strict=True):
            sequence = piece.sequence
            length = min(length, sequence.job.max_tokens - sequence.generated - 1)
            fits = length and sequence.cache.reserve(piece.end + length)
            drafted.append(replace(piece, draft=tuple(guess.tokens[:length])) if fits else piece)
        return drafted

    def _grow(self) -> None:
        """Finds a block for each new token, at the cost of the newest sequence of the lowest priority."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.cache.reserve(max(len(sequence.tokens), sequence.cache.computed + 1)):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _admit(self) -> None:
        # Admitting no earlier than needed lets a prompt hit the blocks of those just before it.
        while self.waiting and self._has_spare_tokens(self.waiting[0]):
            first = self.waiting[0]
            if self._resume(first):
                _insert(self.running, self.waiting.pop(0))
            elif yielding := [sequence for sequence in self.running if _must_yield(sequence, first)]:
                self._preempt(yielding[-1], to_the_back=not _takes_precedence(first, yielding[-1]))
            else:
                return

    def _has_spare_tokens(self, waiter: Sequence) -> bool:
        wanted = sum(
            self._cut(sequence, len(sequence.tokens), may_encode=True)[0] - sequence.cache.computed
            for sequence in self.running
            if sequence.gap > 1 and sequence.order <= waiter.order
        )
        return wanted < self._config.step_tokens

    def _resume(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._config.max_sequences:
            return False
        length = len(sequence.tokens)
        # A prompt's last token, alone, would run on another kernel than it does with a cold cache.
        sequence.cache.resume(sequence.first_wanted if sequence.replying else min(sequence.first_wanted, length - 2))
        if not sequence.cache.reserve(length):
            sequence.cache.release()
            return False
        # A turn at least doubles the length, which bounds all recomputation by twice the final length.
        sequence.turn_ends_at = length + max(self._config.turn_tokens, length)
        return True

    def _preempt(self, sequence: Sequence, to_the_back: bool = False) -> None:
        self.remove(sequence)
        self.preemptions += 1
        if to_the_back:
            self.add(sequence)
        else:
            _insert(self.waiting, sequence)

    def _cut(self, sequence: Sequence, end: int, may_encode: bool) -> tuple[int, int]:
        """Moves a slice's end so that it splits no indivisible span, and the step encodes at most one tile.

        Also returns the length of that tile.
        """
        start, prompt, encoded = sequence.cache.computed, sequence.job.prompt, 0
        if span := prompt.span_split_at(end):
            end = span.start if span.start > start else span.stop
        for at, tile in prompt.tiles_in(start, end):
            if not self._is_encoded(sequence.job.cache_scope, tile):
                if encoded or not may_encode:
                    return max(at, start), encoded
                encoded = tile.length
        return end, encoded


def _halvings(length: int) -> Iterator[int]:
    while length:
        yield length
        length //= 2


def only_decodes(slices: list[Slice]) -> bool:
    return all(piece.sequence.generated and piece.sequence.gap == 1 for piece in slices)


def _insert(queue: list[Sequence], sequence: Sequence) -> None:
    bisect.insort(queue, sequence, key=attrgetter("order"))


def _takes_precedence(waiter: Sequence, running: Sequence) -> bool:
    if running.job.priority != waiter.job.priority:
        return running.job.priority < waiter.job.priority
    return waiter.job.due is not None and waiter.order < running.order


def _must_yield(running: Sequence, waiter: Sequence) -> bool:
    ends_soon = (running.job.due or math.inf) < time.monotonic() + QUEUE_PATIENCE_SECONDS
    had_its_turn = running.job.priority == waiter.job.priority and len(running.tokens) >= running.turn_ends_at
    return _takes_precedence(waiter, running) or (had_its_turn and not ends_soon)
