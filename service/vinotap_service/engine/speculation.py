"""Speculation by prompt lookup: guess that the text goes on as it did before, and check several tokens in one step.

A guess never changes a reply. Each token is still sampled from its own logits, and the next row is used only if that
token was the one guessed.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

MAX_DRAFT_ROWS = 24  # in one step

# The chance that a guess holds, by the length of the match behind it, until a reply's own record says otherwise.
_PRIOR = {2: 0.15, 3: 0.25, 4: 0.35, 6: 0.5, 8: 0.65, 16: 0.85}
_PRIOR_WEIGHT = 3
_MEMORY = 0.95
_LONGEST = max(_PRIOR)
_FULL_BATCH = 12  # sequences; from here a row costs about as much as the token that it might gain
_SIZES = (1, 2, 3, 5, 7, 11, 15, 19, MAX_DRAFT_ROWS)
_HOPELESS = 0.05
_MARGIN = 1.05  # the gain that a draft must promise, since its chances are estimates
_END = "\U0010ffff"


@dataclass(frozen=True, slots=True)
class Guess:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token, and all before it, will hold


class Lookup:
    """The guesses of one sequence, and their record. Tokens are kept as characters, for `str.rfind`."""

    def __init__(self, tokens: list[int], prediction: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which only grows
        # The prompt's end goes before a prediction, so that its very first token is guessed.
        self._text = _as_text(tokens[-_LONGEST:] + prediction) + _END if prediction else ""
        self._start = len(self._text)
        self._record = dict.fromkeys(_PRIOR, (0.0, 0.0))  # hits and tries
        self._last: list[tuple[int, int]] = []  # each token last guessed, with the length of its match

    def guess(self) -> Guess:
        """Also judges the last guess, even if no step checked it, so that a poor record costs nothing to keep."""
        new = self._tokens[len(self._text) - self._start :]
        self._judge(new)
        self._text += _as_text(new)
        matched, after = 0, len(self._text)
        for length in _PRIOR:
            if (at := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            matched, after = length, at + length
        following = self._text[after : after + MAX_DRAFT_ROWS].partition(_END)[0]
        self._last = [(ord(token), _bucket(matched + offset)) for offset, token in enumerate(following)]
        guess, chance = Guess(), 1.0
        for token, length in self._last:
            hits, tries = self._record[length]
            chance *= (hits + _PRIOR_WEIGHT * _PRIOR[length]) / (tries + _PRIOR_WEIGHT)
            guess.tokens.append(token)
            guess.chances.append(chance)
        return guess

    def _judge(self, new: list[int]) -> None:
        for (guessed, length), token in zip(self._last, new, strict=False):
            hits, tries = self._record[length]
            self._record[length] = hits * _MEMORY + (guessed == token), tries * _MEMORY + 1
            if guessed != token:
                return


class Drafter:
    """Sets the drafts' lengths for the most tokens a second, by what steps have been measured to cost."""

    def __init__(self) -> None:
        self._plain_seconds: dict[int, float] = {}  # of a step without drafts, by the number of sequences
        # The cost in plain steps, by that number and the drafts' size. It is no straight line: the first row is dear.
        self._costs: dict[tuple[int, int], float] = {}
        self._scales: dict[int, float] = {}  # how the latest measure compares with the usual

    def lengths(self, guesses: list[Guess], spare_rows: int) -> list[int]:
        """Takes the likeliest tokens, as many as give the step its best rate."""
        batch = len(guesses)
        offers = sorted(((chance, i) for i, guess in enumerate(guesses) for chance in guess.chances), reverse=True)
        offers = [offer for offer in offers[: min(spare_rows, MAX_DRAFT_ROWS)] if offer[0] > _HOPELESS]
        gains = accumulate(chance for chance, _ in offers)
        rates = [batch * _MARGIN, *((batch + gain) / self._cost(batch, rows) for rows, gain in enumerate(gains, 1))]
        taken = Counter(index for _, index in offers[: rates.index(max(rates))])
        return [taken[index] for index in range(batch)]

    @staticmethod
    def suits(batch: int) -> bool:
        return batch < _FULL_BATCH

    def observe(self, batch: int, drafted: int, seconds: float) -> None:
        plain = self._plain_seconds.get(batch)
        # Each rise is bounded, since a stall must not pass for the cost of a step.
        if not drafted:
            self._plain_seconds[batch] = seconds if plain is None else _blend(plain, min(seconds, 2 * plain))
        elif plain:
            cost = self._cost(batch, drafted)
            self._costs[batch, _size_of(drafted)] = cost = _blend(cost, min(max(seconds / plain, 1), 1.5 * cost))
            self._scales[batch] = (cost - 1) / _usual_surcharge(batch, drafted)

    def _cost(self, batch: int, rows: int) -> float:
        untried = 1 + self._scales.get(batch, 1) * _usual_surcharge(batch, rows)
        return self._costs.get((batch, _size_of(rows)), untried)


def _usual_surcharge(batch: int, rows: int) -> float:
    return (3 + _size_of(rows) / 2) / (10 + batch)


def _size_of(rows: int) -> int:
    return next(size for size in _SIZES if size >= rows)


def _blend(old: float, new: float, weight: float = 0.2) -> float:
    return old + weight * (new - old)


def _bucket(matched: int) -> int:
    return max(length for length in _PRIOR if length <= matched)


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
