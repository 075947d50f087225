"""A guess at a sequence's next tokens, and how often such guesses have been right."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_PRIOR_WEIGHT = 3
_FADING = 0.99


@dataclass(frozen=True, slots=True)
class Guess:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token, and all before it, is accepted

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1

    def add(self, token: int, rate: float) -> None:
        self.chances.append(self.chance * rate)
        self.tokens.append(token)


class Acceptance:
    """One reply's acceptance rates, by the kind of guess. They start at the priors, and follow the recent guesses."""

    def __init__(self, priors: Mapping[int, float], memory: float = 0.95) -> None:
        self._priors, self._memory = priors, memory
        self._record = dict.fromkeys(priors, (0.0, 0.0))  # hits and tries

    def rate(self, kind: int) -> float:
        hits, tries = self._record[kind]
        return (hits + _PRIOR_WEIGHT * self._priors[kind]) / (tries + _PRIOR_WEIGHT)

    def judge(self, guessed: list[tuple[int, int]], actual: list[int]) -> None:
        """`guessed` has each token with its kind. Those after a miss say nothing."""
        for (token, kind), right in zip(guessed, actual, strict=False):
            hits, tries = self._record[kind]
            self._record[kind] = hits * self._memory + (token == right), tries * self._memory + 1
            if token != right:
                return

    def fade(self) -> None:
        """Moves the rates back towards the priors."""
        self._record = {kind: (hits * _FADING, tries * _FADING) for kind, (hits, tries) in self._record.items()}
