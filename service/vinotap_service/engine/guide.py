"""Holds a reply to a grammar, and a thought to its budget."""

import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
from llguidance import LLMatcher

from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.unique_items import UniqueItems
from vinotap_service.errors import Reason, RequestError, gist

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A grammar's work holds up the whole batch. A sequence may save up this much CPU time for it, and earns some per token.
_SAVED_SECONDS, _SECONDS_PER_TOKEN = 1.0, 0.02


@dataclass(frozen=True, slots=True)
class Thought:
    opening: bytes
    closing: bytes
    open_at_start: bool
    budget: int | None
    forced_closing: list[int]  # the closing tag, with the newlines around it
    gap: list[int]  # only the newlines after it
    last_character: list[int]  # of the closing tag


@dataclass(frozen=True, slots=True)
class Guidance:
    """Plain data. The worker compiles it into a Guide."""

    grammar: str = ""  # in Lark; it applies once any thought is closed
    thought: Thought | None = None
    reusable: bool = True  # whether the compiled grammar is worth a place in the cache


def _timed(
    method: Callable[Concatenate["Guide", Arguments], Result],
) -> Callable[Concatenate["Guide", Arguments], Result]:
    @functools.wraps(method)
    def timed(guide: "Guide", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if guide._seconds_left < 0:
            raise _cannot_follow("it takes too long for each token")
        began = time.thread_time()
        result = method(guide, *arguments, **options)
        guide._seconds_left -= time.thread_time() - began
        return result

    return timed


class Guide:
    """The state of one sequence. It outlives preemption."""

    def __init__(
        self,
        matcher: LLMatcher | None,
        thought: Thought | None,
        token_bytes: list[bytes],
        end_tokens: frozenset[int],
        unique: UniqueItems | None = None,
    ) -> None:
        self._matcher = matcher
        self._unique = unique
        self._thought = thought
        self._token_bytes = token_bytes
        self._end_tokens = sorted(end_tokens)
        self._thinking = bool(self._thought and self._thought.open_at_start)
        self._spent = 0
        self._seconds_left = _SAVED_SECONDS
        self._recent = b""
        self._due: deque[int] = deque()  # tokens that must come next, and that the grammar is not told of
        self._fast_forward: deque[int] = deque()
        self._enforce_budget()

    def fork(self) -> "Guide":
        """Each sequence uses a fork, since the compiled grammar is shared."""
        fork = copy.copy(self)
        fork._matcher = self._matcher and self._matcher.deep_copy()
        fork._due, fork._fast_forward = self._due.copy(), self._fast_forward.copy()
        return fork

    @_timed
    def mask(self, logits: Floats) -> Floats:
        """The logits, with minus infinity for each token that may not come next."""
        if self._due:
            allowed = np.arange(len(logits)) == self._due[0]
        elif self._matcher is None:
            return logits
        elif self._thinking:  # ending here would leave no answer for the grammar to hold
            allowed = np.ones(len(logits), bool)
            allowed[self._end_tokens] = False
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
            self._require_sound(self._matcher)
        return np.where(allowed, logits, np.float32(-np.inf))

    @_timed
    def strikes(self, tokens: Iterable[int], masked: Floats) -> bool:
        """Masks those of the picked tokens that would repeat a unique item. If there were any, pick again."""
        give_up_at = self._end_of_search()
        if not (repeating := [token for token in tokens if self._repeats(token, give_up_at)]):
            return False
        masked[repeating] = -np.inf
        if masked.max() == -np.inf:
            raise RequestError(Reason.UNSUPPORTED, 'The answer could not go on without breaking "uniqueItems".')
        return True

    @_timed
    def forced(self) -> int | None:
        """The next token, if there is no choice, so that it needs no step of its own."""
        if self._due:
            return self._due[0]
        if self._matcher is None or self._thinking:
            return None
        if self._matcher.is_stopped():
            return self._end_tokens[0]
        if not self._fast_forward:
            self._fast_forward.extend(self._matcher.compute_ff_tokens())
        if self._fast_forward and self._repeats(self._fast_forward[0], self._end_of_search()):
            self._fast_forward.clear()
        return self._fast_forward.popleft() if self._fast_forward else None

    @_timed
    def accept(self, token: int) -> None:
        self._seconds_left = min(self._seconds_left + _SECONDS_PER_TOKEN * (not self._fast_forward), _SAVED_SECONDS)
        due = bool(self._due) and self._due.popleft() == token
        if self._matcher is None or self._thinking:
            if self._thought:
                self._follow(self._thought, token)
        elif not due and token not in self._end_tokens:
            self._matcher.consume_token(token)
            self._require_sound(self._matcher)
            self._unique = self._unique and self._unique.after(token)

    def _end_of_search(self) -> float:
        """Looking ahead for repeated items is optional, so it leaves half of the saved time to the grammar."""
        return time.thread_time() + self._seconds_left - _SAVED_SECONDS / 2

    def _repeats(self, token: int, give_up_at: float) -> bool:
        if not (self._unique and self._matcher) or self._due or self._thinking or token in self._end_tokens:
            return False
        return self._unique.forbids(token, self._matcher, give_up_at)

    def _follow(self, thought: Thought, token: int) -> None:
        self._recent += self._token_bytes[token]
        if not self._thinking:
            # Only the reply's first words can open a thought. Later the tag may be a word of the answer.
            start = self._recent.lstrip()
            self._thinking = start.startswith(thought.opening)
            self._thought = thought if self._thinking or thought.opening.startswith(start) else None
        elif thought.closing in self._recent:
            self._thinking, self._thought = False, None
            if self._matcher and not self._due:
                self._due.extend(thought.gap)
        else:
            self._spent, self._recent = self._spent + 1, self._recent[-len(thought.closing) :]
            if not self._due and self._recent.endswith(thought.closing[:-1]):
                # Left free, a token could run past the tag and into the answer, where the grammar would not see it.
                self._due.extend(thought.last_character)
        self._enforce_budget()

    def _enforce_budget(self) -> None:
        thought = self._thought
        if thought and thought.budget is not None and self._thinking and self._spent >= thought.budget:
            self._due = self._due or deque(thought.forced_closing)

    @staticmethod
    def _require_sound(matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise _cannot_follow(gist(ValueError(matcher.get_error())))


def _cannot_follow(why: str) -> RequestError:
    return RequestError(Reason.UNSUPPORTED, f"The grammar could not be followed any further: {why}.")
