"""Guesses with a small model. It has its own cache, which follows each sequence's accepted tokens."""

import time
from bisect import bisect
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from vinotap_service.engine.cache.coordinator import SequenceCache
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.decoding.acceptance import Acceptance, Guess
from vinotap_service.engine.decoding.draft_lengths import follow
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, Draft
from vinotap_service.engine.sequence import Sequence
from vinotap_service.errors import RequestError

# The prior acceptance rate of a guess, by the draft's own probability for it.
_CONFIDENCES, _PRIOR = (0.15, 0.3, 0.5, 0.7, 0.9), dict(enumerate((0.3, 0.42, 0.55, 0.7, 0.85, 0.96)))
_ANY = 0  # the one kind in the record of all guesses
_USUAL_RATE, _LONG_MEMORY = 0.7, 0.99  # long enough for the rate to fall below the cost of the cheapest draft
_PATIENCE, _LONGEST_REST = 4, 64  # misses in a row before the draft rests, and tokens
_STEP_TOKENS = 256
_FEW_TOKENS = 16  # a step of more is a prefill


@dataclass(eq=False)
class Drafting:
    """The draft's state for one sequence."""

    sequence: Sequence
    cache: SequenceCache
    guess: Guess = field(default_factory=Guess)
    is_open: bool = False  # whether the guess can grow
    by_confidence: Acceptance = field(default_factory=lambda: Acceptance(_PRIOR))
    overall: Acceptance = field(default_factory=lambda: Acceptance({_ANY: _USUAL_RATE}, _LONG_MEMORY))
    kinds: list[int] = field(default_factory=list)  # of the guess's tokens
    guessed_at: int = 0
    misses: int = 0  # first guesses in a row
    rests_until: int = 0  # a length of the sequence
    guide: Guide | None = None  # has followed the guess
    # Guesses are computed in a fork, since recurrent state cannot be rolled back.
    fork: SequenceCache | None = None
    fork_tokens: list[int] = field(default_factory=list)

    @property
    def rate(self) -> float:
        """The chance that the next guess is right, before its confidence is known."""
        return self.overall.rate(_ANY)

    @property
    def lag(self) -> int:
        return len(self.sequence.tokens) - self.cache.computed

    def begin(self) -> None:
        """Learns from the last guess. Without one the rate recovers, so that the draft is tried again."""
        actual = self.sequence.tokens[self.guessed_at :][: len(self.kinds)]
        self.by_confidence.judge(list(zip(self.guess.tokens, self.kinds, strict=True)), actual)
        self.overall.judge([(token, _ANY) for token in self.guess.tokens], actual)
        length = len(self.sequence.tokens)
        if not self.kinds:
            self.overall.fade()
        elif actual:
            self.misses = 0 if actual[0] == self.guess.tokens[0] else self.misses + 1
            if self.misses >= _PATIENCE:  # an average would take many more misses to show that the text has changed
                self.rests_until = length + min(2 << (self.misses - _PATIENCE), _LONGEST_REST)
        self.guess, self.kinds, self.guessed_at, self.is_open = Guess(), [], length, length >= self.rests_until
        self.guide = None

    def end(self) -> None:
        if self.fork:
            self.fork.release()
        self.fork = self.guide = None


class DraftModel:
    def __init__(self, draft: Draft) -> None:
        self.step_seconds = 0.0  # of a step that makes guesses; 0 until one is measured
        self.prefill_seconds = 0.0  # for each token
        self._draft, self._runner = draft, draft.runner
        self._pools = [BlockPool(spec.block_count) for spec in draft.runner.cache_groups]
        self._states: dict[Sequence, Drafting] = {}

    def follow(self, sequences: list[Sequence]) -> dict[Sequence, Drafting]:
        """Forgets all other sequences. Their blocks stay in the prefix cache."""
        for sequence in self._states.keys() - set(sequences):
            (state := self._states.pop(sequence)).end()
            state.cache.release()
        for sequence in sequences:
            if sequence not in self._states:
                self._states[sequence] = Drafting(sequence, self._new_cache(sequence, sequence.tokens))
            (state := self._states[sequence]).begin()
            if not state.cache.computed:
                state.cache.release()
                state.cache.resume(len(sequence.tokens) - 1, len(sequence.tokens))
        return self._states

    def extend(self, states: list[Drafting]) -> None:
        """One step, which adds a token to each guess. A sequence that lags far behind only catches up."""
        began, budget, planned = time.monotonic(), _STEP_TOKENS, []
        for state in sorted(states, key=lambda one: one.lag):
            state.is_open = False
            if budget > 0 and (step := self._plan(state, budget)):
                planned.append((state, *step))
                budget -= len(step[1].tokens)
        if not planned:
            return
        rows = iter(self._runner.run([chunk for _, _, chunk in planned]))
        for state, cache, chunk in planned:
            cache.commit(len(chunk.tokens))
            cache.end_step()
            if chunk.logit_rows:
                with suppress(RequestError):  # a grammar that fails on a guess need not fail on the reply
                    self._add_guess(state, next(rows))
        seconds, tokens = time.monotonic() - began, _STEP_TOKENS - budget
        if tokens > _FEW_TOKENS * len(planned):
            self.prefill_seconds = follow(self.prefill_seconds or None, seconds / tokens)
        else:
            self.step_seconds = follow(self.step_seconds or None, seconds)

    def _new_cache(self, sequence: Sequence, tokens: list[int]) -> SequenceCache:
        return SequenceCache(self._runner, self._pools, sequence.job, tokens)

    def _plan(self, state: Drafting, budget: int) -> tuple[SequenceCache, Chunk] | None:
        """None when there is no room."""
        cache, tokens = state.cache, state.sequence.tokens
        if state.guess.tokens:
            if not state.fork:
                state.fork_tokens = tokens.copy()
                state.fork = self._new_cache(state.sequence, state.fork_tokens)
                if not cache.fork(state.fork):
                    return None
            cache, tokens = state.fork, state.fork_tokens
            tokens.append(state.guess.tokens[-1])
        if not (cache.computed < len(tokens) <= self._draft.context and cache.reserve(len(tokens))):
            if cache.outgrown_by(len(tokens)):
                cache.release()
            return None
        start = cache.computed
        end = cache.chunk_end(min(len(tokens), start + budget))
        # Tokens that only the large model has, such as those of an image, mean nothing to the draft.
        known = [token if token < self._draft.known_tokens else 0 for token in tokens[start:end]]
        return cache, Chunk(
            known, start, cache.for_chunk(end, 0), int(end == len(tokens)), long_context=cache.long_context
        )

    def _add_guess(self, state: Drafting, logits: Floats) -> None:
        sequence, width = state.sequence, self._draft.target_vocabulary
        logits = logits[:width]
        if len(logits) < width and (sequence.guide or sequence.sampler.needs_all_logits(len(logits))):
            logits = np.pad(logits, (0, width - len(logits)), constant_values=-np.inf)
        if sequence.guide:
            state.guide = state.guide or sequence.guide.fork()
            if not np.isfinite((logits := state.guide.mask(logits)).max()):  # all that may come next was trimmed
                return
        token, confidence = sequence.sampler.foresee(logits, len(state.kinds), width)
        state.kinds.append(kind := bisect(_CONFIDENCES, confidence))
        state.guess.add(token, state.by_confidence.rate(kind))
        if token not in sequence.job.end_tokens:
            if state.guide:
                state.guide.accept(token)
            # The engine would add a forced token, and drop the later rows.
            state.is_open = not state.guide or state.guide.forced() is None
