"""Speculative decoding by prompt lookup: guess that text repeats, and check the draft in one step.

A draft never changes a reply. Each token is still sampled from its own logits, and the next row is used only if that
token was the one drafted.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

from vinotap_service.engine.decoding.plain import Pick, Strategy
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import MAX_DRAFT_ROWS, Runner
from vinotap_service.engine.scheduler import Scheduled, SchedulerConfig
from vinotap_service.engine.sequence import Sequence

# The prior acceptance rate of a drafted token, by the length of the match before it. Each reply refines it.
_PRIOR = {2: 0.15, 3: 0.25, 4: 0.35, 6: 0.5, 8: 0.65, 16: 0.85}
_PRIOR_WEIGHT = 3
_MEMORY = 0.95
_LONGEST = max(_PRIOR)
_FULL_BATCH = 12  # sequences; from here a drafted token costs about as much as it might save
_SIZES = (1, 2, 3, 5, 7, 11, 15, 19, MAX_DRAFT_ROWS)
_HOPELESS = 0.05
_MARGIN = 1.05  # the least predicted speedup, since acceptance rates are only estimates
_END = "\U0010ffff"


class PromptLookupDecoding(Strategy):
    def __init__(self, runner: Runner, config: SchedulerConfig) -> None:
        super().__init__(runner, config)
        self._drafter = Drafter()
        self._lookups = WeakKeyDictionary[Sequence, Lookup]()

    def claim(self, sequence: Sequence) -> bool:
        if self._config.speculation and sequence.job.decoding is None:
            self._lookups[sequence] = Lookup(sequence.tokens, sequence.job.prediction)
        return sequence in self._lookups

    def propose(self, batch: list[Scheduled], spare_tokens: int) -> list[tuple[Scheduled, list[int]]]:
        if len(batch) >= _FULL_BATCH:
            return []
        guesses = [self._lookups[one.sequence].guess() if one.sequence.strategy is self else Guess() for one in batch]
        lengths = self._drafter.lengths(guesses, spare_tokens)
        return [(one, guess.tokens[:n]) for one, guess, n in zip(batch, guesses, lengths, strict=True) if n]

    def observe(self, batch: list[Scheduled], seconds: float) -> None:
        self._drafter.observe(len(batch), sum(len(one.draft) for one in batch), seconds)

    def sample(self, sequence: Sequence, scheduled: Scheduled, logits: Floats) -> Iterator[Pick]:
        for index, drafted in enumerate([*scheduled.draft, None], -1 - len(scheduled.draft)):
            token = sequence.sampler.pick(sequence.allowed(logits[index]))
            yield Pick(token, logits[index], 0 if token == drafted else None)
            if sequence.uncomputed:  # the draft was wrong, or a grammar added tokens
                return


@dataclass(frozen=True, slots=True)
class Guess:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token, and all before it, is accepted


class Lookup:
    """Guesses for one sequence, and tracks how often it was right. Tokens are kept as characters, for `str.rfind`."""

    def __init__(self, tokens: list[int], prediction: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which only grows
        # The prompt's end goes before a prediction, so that its very first token is guessed.
        self._text = _as_text(tokens[-_LONGEST:] + prediction) + _END if prediction else ""
        self._start = len(self._text)
        self._record = dict.fromkeys(_PRIOR, (0.0, 0.0))  # hits and tries
        self._last: list[tuple[int, int]] = []  # each token last guessed, with the length of its match

    def guess(self) -> Guess:
        """Also scores the previous guess against the new tokens, so that rates are learnt even without drafts."""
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
        # The cost in plain steps, by that number and the drafts' size. It is not linear: the first row costs most.
        self._costs: dict[tuple[int, int], float] = {}
        self._scales: dict[int, float] = {}  # the measured cost relative to `_usual_surcharge`

    def lengths(self, guesses: list[Guess], spare_rows: int) -> list[int]:
        """Takes the likeliest tokens, as many as give the step its best rate."""
        batch = len(guesses)
        offers = sorted(((chance, i) for i, guess in enumerate(guesses) for chance in guess.chances), reverse=True)
        offers = [offer for offer in offers[: min(spare_rows, MAX_DRAFT_ROWS)] if offer[0] > _HOPELESS]
        gains = accumulate(chance for chance, _ in offers)
        rates = [batch * _MARGIN, *((batch + gain) / self._cost(batch, rows) for rows, gain in enumerate(gains, 1))]
        taken = Counter(index for _, index in offers[: rates.index(max(rates))])
        return [taken[index] for index in range(batch)]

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
