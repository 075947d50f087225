"""Log probabilities, as the model gives them: before any penalty, filter or temperature."""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# JSON has no infinity. OpenAI reports this for a token that cannot occur.
LOWEST_LOGPROB = -9999.0
_SEGMENTS = 128
_RIVAL = struct.Struct("=id")


@dataclass(frozen=True, slots=True)
class Candidate:
    id: int
    probability: float
    entropy: float | None
    score: float


@dataclass(frozen=True, slots=True)
class Lookahead:
    """How future-entropy sampling chose a token."""

    alpha: float
    candidates: list[Candidate]


class Score:
    """The likeliest tokens are packed, into a seventh of the memory, since a prompt's scores are all held at once."""

    __slots__ = "_top", "logprob", "lookahead"

    def __init__(self, logprob: float, top: list[tuple[int, float]], lookahead: Lookahead | None = None) -> None:
        self.logprob = logprob
        self.lookahead = lookahead
        self._top = b"".join(_RIVAL.pack(*one) for one in top)

    @property
    def top(self) -> list[tuple[int, float]]:
        """Token and logprob, best first."""
        return list(_RIVAL.iter_unpack(self._top))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Score) and all(getattr(self, one) == getattr(other, one) for one in self.__slots__)

    def __repr__(self) -> str:
        return f"Score({self.logprob}, {self.top}, {self.lookahead})"


def peak_of(logits: Floats) -> float:
    peak = float(logits.max())
    if not np.isfinite(peak):
        raise FloatingPointError("The model's logits are not finite; try --precision f32.")
    return peak


def top_indices(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first, without sorting the rest."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    # The `count`th largest of the segments' maxima is a lower bound for the result, and rules most values out.
    segments = max(count, min(len(values), _SEGMENTS))
    peaks = values[: len(values) - len(values) % segments].reshape(segments, -1).max(axis=1)
    near = np.flatnonzero(~(values < np.partition(peaks, -count)[-count]))
    best = near[np.sort(np.argpartition(values[near], -count)[-count:])]
    return best[np.argsort(-values[best], kind="stable")]


def score(logits: Floats, token: int, top_count: int, lookahead: Lookahead | None = None) -> Score:
    shifted = logits - np.float32(peak_of(logits))
    log_total = float(np.log(np.exp(shifted).sum()))

    def logprob(index: int) -> float:
        return max(float(shifted[index]) - log_total, LOWEST_LOGPROB)

    top = [(index, logprob(index)) for index in top_indices(logits, top_count).tolist()]
    return Score(logprob(token), top, lookahead)
