"""Decides which tokens each step computes, and who holds the cache's blocks."""

import bisect
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from vinotap_service.engine.job import Tile
from vinotap_service.engine.pacing import Costs, Pacer, Span, is_favoured
from vinotap_service.engine.runner import MAX_DRAFT_ROWS
from vinotap_service.engine.sequence import Sequence
from vinotap_service.engine.shares import Shares, flow_of

# A job with no deadline queues as if it had this one, so that a flow of urgent ones cannot starve it.
QUEUE_PATIENCE_SECONDS = 30
_DOUBLING_DEPTH = 1400  # the position at which attention costs as much as the rest, measured on a small Llama
_CONTESTED_PARTS = 4  # beside other flows, a step prefills only this part of its budget, so that none waits long
_RIDE_ALONG = 1.25  # sequences that are ahead of their share may lengthen a step by this factor


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    step_tokens: int = 256
    max_sequences: int = 64
    turn_tokens: int = 256  # the least that a sequence may generate before waiting ones can preempt it
    speculation: bool = True
    equal_tokens_from: int | None = None  # sequences; see Shares


@dataclass(slots=True)
class Scheduled:
    """The positions of a sequence that one step computes."""

    sequence: Sequence
    start: int
    end: int
    logit_rows: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `end` on
    branches: tuple[int, ...] = ()  # tokens to try at `end`, each apart from the others
    image_tokens: int = 0  # that it encodes
    is_rider: bool = False  # it is ahead of its share, and joins only because that costs little
    new_tokens: int = field(init=False)  # that it yields, without drafts

    def __post_init__(self) -> None:
        sequence = self.sequence
        self.new_tokens = (self.end == len(sequence.tokens)) * (1 if sequence.prefilled else sequence.job.choices)

    @property
    def spans(self) -> list[Span]:
        return [(self.start, 1)] * len(self.branches) or [(self.start, self.end - self.start)]

    def add_draft(self, tokens: list[int]) -> None:
        """A draft takes only free blocks, so it never causes a preemption."""
        tokens = tokens[: self.sequence.job.max_tokens - self.sequence.generated - 1]
        while tokens and not self.sequence.cache.reserve(self.end + len(tokens), len(tokens)):
            tokens.pop()
        self.draft = tuple(tokens)


class Scheduler:
    """A running sequence holds the blocks that its tokens need, and a waiting one holds none.

    The lists are in order of priority and deadline. The first running sequence is never preempted to let another grow,
    and a sequence yields its turn only after generating, so every sequence makes progress. That order holds within a
    tenant. Between tenants, places go to whoever holds the fewest, and steps are divided by `Shares`.
    """

    def __init__(self, config: SchedulerConfig, is_encoded: Callable[[bytes, Tile], bool], costs: Costs | None) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.paused: list[Sequence] = []  # their clients read too slowly; they hold no blocks either
        self.preemptions = 0
        self._costs = costs
        self._config = config
        self._is_encoded = is_encoded
        self._shares = Shares(costs, config.equal_tokens_from)
        self._tickets = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.served_at = now = time.monotonic()
        queue_by = math.inf if sequence.prefilled else sequence.job.queue_by  # one that yielded its turn goes last
        sequence.place = min(queue_by, now + QUEUE_PATIENCE_SECONDS), next(self._tickets)
        _insert(self.waiting, sequence)

    def add_fork(self, parent: Sequence, child: Sequence) -> None:
        """Runs `child` on its parent's state, or, when there is no room, queues it to compute its own."""
        child.place, child.turn_ends_at, child.served_at = parent.place, parent.turn_ends_at, parent.served_at
        _insert(self.waiting, child)  # first, so that it can be removed if the copy fails
        if self._has_room_for(child) and parent.cache.fork(child.cache):
            self.waiting.remove(child)
            _insert(self.running, child)

    def remove(self, sequence: Sequence) -> None:
        next(queue for queue in (self.running, self.waiting, self.paused) if sequence in queue).remove(sequence)
        sequence.cache.release()

    def set_paused(self, sequence: Sequence, paused: bool) -> None:
        if paused != (sequence in self.paused):
            self.remove(sequence)
            _insert(self.paused if paused else self.waiting, sequence)

    def isolate(self, scheduled: Scheduled) -> None:
        """Computes a sequence again, in steps of its own up to this one, which failed and may have spoilt its state."""
        scheduled.sequence.alone_until = scheduled.end + len(scheduled.draft) + bool(scheduled.branches)
        self._preempt(scheduled.sequence)

    def plan(self) -> list[Scheduled]:
        """Variants cannot share a step, so they take turns."""
        self._grow()
        self._admit()
        due, ahead = self._shares.split(self.running, self.waiting, now := time.monotonic())
        if suspect := next((one for one in self.running if one.cache.computed < one.alone_until), None):
            return self._fill([suspect], Pacer([], None, 0))
        pacer, last_turns = Pacer(due, self._costs, now), dict[str, float]()
        for sequence in due:
            last_turns[sequence.job.variant] = max(last_turns.get(sequence.job.variant, 0), sequence.served_at)
        plans = (
            self._fill(_of_variant(due, variant), pacer) for variant in sorted(last_turns, key=last_turns.__getitem__)
        )
        # Deadlines can hold each other back in a cycle. The step then ignores them.
        batch = next(filter(None, plans), None) or (
            self._fill(_of_variant(due, due[0].job.variant), Pacer([], None, 0)) if due else []
        )
        return batch + self._riders(batch, ahead, pacer)

    def charge(self, batch: list[Scheduled], seconds: float) -> None:
        """Riders pay only for what they added."""
        riders, others = [one for one in batch if one.is_rider], [one for one in batch if not one.is_rider]
        added = 1 - self._cost(others) / self._cost(batch) if riders else 0
        for group, part in (others, 1 - added), (riders, added):
            self._shares.charge(group, part * seconds)

    def _cost(self, batch: list[Scheduled]) -> float:
        assert self._costs
        step = self._costs.step(batch[0].sequence.job.variant, [span for one in batch for span in one.spans])
        return step + self._costs.picture(sum(one.image_tokens for one in batch))

    def _riders(self, batch: list[Scheduled], ahead: list[Sequence], pacer: Pacer) -> list[Scheduled]:
        """A few more decodes cost a step little, so leaving them out would waste the machine."""
        if not (batch and ahead and self._costs) or self._shares.by_tokens:
            return []
        variant, spans = batch[0].sequence.job.variant, [span for one in batch for span in one.spans]
        riders: list[Scheduled] = []
        longest = _RIDE_ALONG * self._costs.step(variant, spans)
        room = self._config.step_tokens - sum(length for _, length in spans)
        for sequence in [one for one in _of_variant(ahead, variant) if one.is_decoding and one.uncomputed == 1]:
            spans.append((start := sequence.cache.computed, 1))
            if len(riders) >= room or self._costs.step(variant, spans) > longest or not pacer.allows(sequence, spans):
                break
            riders.append(Scheduled(sequence, start, start + 1, 1, is_rider=True))
        return riders

    def _fill(self, sequences: list[Sequence], pacer: Pacer) -> list[Scheduled]:
        """Spends one step's token budget: on decodes first, then on prefills."""
        batch, spans, any_decode = [], list[Span](), any(sequence.is_decoding for sequence in self.running)
        tokens_left, may_encode, branched = self._config.step_tokens, True, 0
        prefill_left = math.ceil(tokens_left / _CONTESTED_PARTS) if self._shares.contested else tokens_left
        for sequence in sorted(sequences, key=_share_order):
            if tokens_left <= 0:
                break
            start = sequence.cache.computed
            if not sequence.uncomputed:
                if branched and len(sequence.branches) > min(tokens_left, sequence.cache.most_branches() - branched):
                    continue  # fewer branches would change its reply, so it waits for its turn
                branches = sequence.branches[:tokens_left]
                if pacer.allows(sequence, spans + [(start, 1)] * len(branches)):
                    batch.append(Scheduled(sequence, start, start, 0, branches=branches))
                    spans, tokens_left = spans + [(start, 1)] * len(branches), tokens_left - len(branches)
                    branched += len(branches)
                continue
            # Deep in a prompt each token costs more, so chunks shrink to keep decode latency steady.
            most = tokens_left if sequence.is_decoding else max(min(tokens_left, prefill_left), 0)
            affordable = math.ceil(most / (1 + start / _DOUBLING_DEPTH)) if any_decode else most
            for length in _halvings(min(sequence.uncomputed, affordable)):
                end, image_tokens = self._cut(sequence, start + length, may_encode)
                if end > start and pacer.allows(sequence, [*spans, (start, end - start)], image_tokens):
                    logit_rows = max(0, end - max(start, sequence.first_wanted))
                    batch.append(Scheduled(sequence, start, end, logit_rows, image_tokens=image_tokens))
                    prefill_left -= 0 if sequence.is_decoding else end - start
                    spans.append((start, end - start))
                    tokens_left, may_encode = tokens_left - (end - start), may_encode and not image_tokens
                    break
        return batch

    def spare_tokens(self, batch: list[Scheduled]) -> int:
        """The room for drafts in a step that only decodes. They never delay a prefill or another's latency target."""
        if (
            self.waiting
            or self._shares.by_tokens
            or (len(batch) > 1 and any(one.sequence.job.token_seconds for one in batch))
        ):
            return 0
        return min(self._config.step_tokens - len(batch), MAX_DRAFT_ROWS)

    def _grow(self) -> None:
        """Finds a block for each new token, preempting other sequences if needed."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.cache.reserve(sequence.next_length):
                index += 1
            else:
                self._preempt(
                    sequence if sequence.cache.outgrown_by(sequence.next_length) else self._victim(self.running)
                )
                index = 0  # the victim may have stood before it

    def _victim(self, sequences: list[Sequence]) -> Sequence:
        """Of the lowest priority, the newest of the tenant that holds the most places."""
        held = self._places()
        return max(reversed(sequences), key=lambda one: (-one.job.priority, held[one.job.tenant]))

    def _places(self) -> Counter[str]:
        return Counter(sequence.job.tenant for sequence in self.running)

    def _admit(self) -> None:
        # Admitting as late as possible lets a prompt hit the prefix cached by those just before it.
        while self.waiting and (first := self._next_waiter(held := self._places())):
            if self._resume(first):
                self.waiting.remove(first)
                _insert(self.running, first)
            elif yielding := [sequence for sequence in self.running if _must_yield(sequence, first, held)]:
                victim = self._victim(yielding)
                self._preempt(victim, to_the_back=_had_its_turn(victim, first) and not _takes_precedence(first, victim))
            else:
                return

    def _next_waiter(self, held: Counter[str]) -> Sequence | None:
        """Of the first of each tenant, the one whose tenant holds the fewest places."""
        firsts = {sequence.job.tenant: sequence for sequence in reversed(self.waiting)}.values()
        return min(
            filter(self._has_spare_tokens, firsts), key=lambda one: (held[one.job.tenant], one.order), default=None
        )

    def _has_spare_tokens(self, waiter: Sequence) -> bool:
        wanted = sum(
            self._cut(sequence, len(sequence.tokens), may_encode=True)[0] - sequence.cache.computed
            for sequence in self.running
            if sequence.uncomputed > 1 and sequence.order <= waiter.order and flow_of(sequence) == flow_of(waiter)
        )
        return wanted < self._config.step_tokens

    def _has_room_for(self, sequence: Sequence) -> bool:
        count, branches = len(self.running) + 1, max(one.branch_limit for one in (sequence, *self.running))
        return count == 1 or (count <= self._config.max_sequences and sequence.cache.has_room_for(count, branches))

    def _resume(self, sequence: Sequence) -> bool:
        if not self._has_room_for(sequence):
            return False
        length = len(sequence.tokens)
        # Recompute at least two tokens: a lone one runs on another kernel, so a hit would change the logits.
        limit = sequence.first_wanted if sequence.prefilled else min(sequence.first_wanted, length - 2)
        sequence.cache.resume(limit, sequence.next_length)
        # Without room for its branches, it would be recomputed and preempted again at every step.
        if not sequence.cache.reserve(sequence.next_length):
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
        """Moves a chunk's end so that it splits no indivisible span, and the step encodes at most one tile.

        Also returns the length of that tile.
        """
        start, prompt, encoded = sequence.cache.computed, sequence.job.prompt, 0
        if span := prompt.span_split_at(end := sequence.cache.chunk_end(end)):
            end = span.start if span.start > start else span.stop
        for at, tile in prompt.tiles_in(start, end):
            if not self._is_encoded(sequence.job.cache_scope, tile):
                if encoded or not may_encode:
                    return max(at, start), encoded
                encoded = tile.length
        return end, encoded


def _of_variant(sequences: list[Sequence], variant: str) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.job.variant == variant]


def _share_order(sequence: Sequence) -> tuple[bool, bool, float]:
    return not is_favoured(sequence), sequence.uncomputed > 1, sequence.served_at if sequence.branches else 0


def _halvings(length: int) -> Iterator[int]:
    while length:
        yield length
        length //= 2


def _insert(queue: list[Sequence], sequence: Sequence) -> None:
    bisect.insort(queue, sequence, key=attrgetter("order"))


def _takes_precedence(waiter: Sequence, running: Sequence) -> bool:
    if running.job.priority != waiter.job.priority:
        return running.job.priority < waiter.job.priority
    return waiter.job.due is not None and waiter.order < running.order


def _had_its_turn(running: Sequence, waiter: Sequence) -> bool:
    ends_soon = (running.job.due or math.inf) < time.monotonic() + QUEUE_PATIENCE_SECONDS
    return running.job.priority == waiter.job.priority and len(running.tokens) >= running.turn_ends_at and not ends_soon


def _must_yield(running: Sequence, waiter: Sequence, held: Counter[str]) -> bool:
    """To another tenant it yields only if its own holds more places, and at once if that evens them out."""
    surplus = 1 if running.job.tenant == waiter.job.tenant else held[running.job.tenant] - held[waiter.job.tenant]
    return surplus > 1 or (surplus == 1 and (_takes_precedence(waiter, running) or _had_its_turn(running, waiter)))
