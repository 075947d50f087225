"""Picks a token from a row of logits: penalties and bias, temperature, top-k, top-p, min-p, then a draw.

A new option is a field of Sampling, and a function listed under the field's name in _PROCESSORS or _FILTERS.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.logprobs import Floats, peak_of, top_indices

Indices = NDArray[np.intp]
# Given the logits, the reply's distinct tokens and their counts, returns some tokens and their new logits.
Processor = Callable[[Floats, Indices, Floats], tuple[Indices | slice, Floats]]
Step = TypeVar("Step")

# Dividing by less than this overflows, and would pick the likeliest token anyway.
GREEDY_BELOW = 1e-5
_FEW_BIASES = 1000


class Bias(Mapping[int, float]):
    """A bias for many tokens, as one row. It crosses to the worker as a block, and a step adds it in one pass."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        tokens = np.fromiter(bias.keys(), np.intp, len(bias))
        self.row = np.zeros(tokens.max() + 1, np.float32)
        self.row[tokens] = np.fromiter(bias.values(), np.float32, len(bias))

    def __getitem__(self, token: int) -> float:
        if not 0 <= token < len(self.row):
            raise KeyError(token)
        return float(self.row[token])

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.row)))

    def __len__(self) -> int:
        return len(self.row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bias) and np.array_equal(self.row, other.row)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    repetition_window: int = -1  # how many of the latest tokens the repetition penalty covers; -1 for all

    def __post_init__(self) -> None:
        if len(self.logit_bias) > _FEW_BIASES and not isinstance(self.logit_bias, Bias):
            object.__setattr__(self, "logit_bias", Bias(self.logit_bias))


def truncates(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or bool(_active(_FILTERS, sampling))


def _active(chain: Mapping[str, Step], sampling: Sampling) -> list[tuple[Step, Any]]:
    """Each function whose option is not at its default, with the option's value."""
    return [(step, value) for name, step in chain.items() if (value := getattr(sampling, name)) != getattr(_OFF, name)]


class Sampler:
    """The sampling state of one choice. It outlives preemption, so a recomputed sequence goes on as it would have."""

    def __init__(self, sampling: Sampling, prompt: list[int], choice: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, choice])
        window = sampling.repetition_window
        self._recent = deque(prompt, None if window < 0 else window)  # of the prompt and the reply
        self._processors = [make(value, self._recent) for make, value in _active(_PROCESSORS, sampling)]
        self._generated: Counter[int] = Counter()
        self._noises: deque[Floats | int] = deque()  # of the next draws, once they have been foreseen

    def pick(self, logits: Floats) -> int:
        """Samples a token. Leaves `logits` as they are."""
        adjusted = self.adjust(logits)
        if self._sampling.temperature >= GREEDY_BELOW:
            return self.draw(*candidates(adjusted, self._sampling))
        token = int(adjusted.argmax())
        peak_of(adjusted[token : token + 1])  # raises if the logits have a NaN, which argmax would pick
        return token

    def foresee(self, logits: Floats, ahead: int, vocabulary: int) -> tuple[int, float]:
        """What another model's logits would give, `ahead` picks from now, and its probability. It changes no pick.

        It uses the noise of that pick, so two models that nearly agree mostly draw the same token.
        """
        if self._sampling.temperature < GREEDY_BELOW:
            _, weights = candidates(adjusted := self.adjust(logits), _OFF)
            return int(adjusted.argmax()), 1 / float(weights.sum())
        tokens, weights = candidates(self.adjust(logits), self._sampling)
        winner = self._race(tokens, weights, ahead, vocabulary)
        return winner if tokens is None else int(tokens[winner]), float(weights[winner] / weights.sum())

    def needs_all_logits(self, count: int) -> bool:
        """Whether those of the first `count` tokens are too few to foresee with."""
        return bool(self._processors) or self._sampling.top_k >= count

    def count(self, token: int) -> None:
        """Notes a token of the reply, for the penalties."""
        self._generated[token] += 1
        self._recent.append(token)

    def adjust(self, logits: Floats) -> Floats:
        """The logits after the penalties and the bias."""
        if self._processors:
            logits, counts = logits.copy(), np.fromiter(self._generated.values(), np.float32)
            generated = np.fromiter(self._generated.keys(), np.intp)
            for process in self._processors:
                tokens, values = process(logits, generated, counts)
                logits[tokens] = values
        return logits

    def draw(self, tokens: Indices | None, weights: Floats) -> int:
        winner = self._race(tokens, weights, 0, len(weights))
        self._noises.popleft()
        return winner if tokens is None else int(tokens[winner])

    def _race(self, tokens: Indices | None, weights: Floats, ahead: int, vocabulary: int) -> int:
        # An exponential race. Unlike a walk along the cumulative sum, it rarely changes its winner when the logits
        # change a little, provided that a token's noise does not depend on the other candidates.
        while len(self._noises) <= ahead:
            if tokens is None:
                self._noises.append(self._random.standard_exponential(vocabulary, np.float32))
            else:
                self._noises.append(self._random.bit_generator.random_raw())
        if isinstance(noise := self._noises[ahead], int):
            assert tokens is not None
            noise = _exponential_noise(tokens, noise)
        return int((weights / np.maximum(noise[: len(weights)], np.float32(1e-30))).argmax())


def _exponential_noise(tokens: Indices, key: int) -> Floats:
    """Uses SplitMix64, which gives a token's noise without computing that of the tokens before it."""
    bits = tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    noise: Floats = -np.log1p((bits >> 11) * -(2.0**-53)).astype(np.float32)
    return noise


def candidates(logits: Floats, sampling: Sampling) -> tuple[Indices | None, Floats]:
    """The tokens that pass the filters (None for all), and their weights relative to the likeliest one."""
    peak = np.float32(peak_of(logits))
    tokens = top_indices(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - peak
    weights *= np.float32(1 / sampling.temperature)
    np.exp(weights, out=weights)
    for keep, value in _active(_FILTERS, sampling):
        kept = keep(weights, value)
        tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    return tokens, weights


def _repetition_penalty(penalty: float, recent: deque[int]) -> Processor:
    prompted = np.unique(recent).astype(np.intp)

    def process(logits: Floats, generated: Indices, counts: Floats) -> tuple[Indices, Floats]:
        has_window = recent.maxlen is not None
        seen = np.fromiter(recent, np.intp) if has_window else np.concatenate([prompted, generated])
        return seen, np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)

    return process


def _logit_bias(bias: Mapping[int, float], recent: deque[int]) -> Processor:
    if isinstance(bias, Bias):
        row, span = bias.row, slice(len(bias))
        return lambda logits, generated, counts: (span, logits[span] + row)
    tokens, values = np.fromiter(bias.keys(), np.intp), np.fromiter(bias.values(), np.float32)
    return lambda logits, generated, counts: (tokens, logits[tokens] + values)


def _above(weights: Floats, floor: float) -> Indices:
    return np.flatnonzero(weights >= floor)


def _nucleus(weights: Floats, top_p: float) -> Indices:
    """The fewest heaviest entries that hold `top_p` of the weight. Sorts only those that might be among them."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-3, 1e-4, 1e-6, 0.0):
        heavy = _above(weights, floor)
        descending = np.sort(own := weights[heavy])[::-1]
        if (held := descending.cumsum(dtype=np.float64))[-1] >= wanted:
            break
    count = min(int(held.searchsorted(wanted)) + 1, len(heavy))
    kept: Indices = heavy[own >= descending[count - 1]]
    return kept if len(kept) == count else kept[top_indices(weights[kept], count)]  # a tie at the edge


_OFF = Sampling()
# Both chains run in order. A processor is made once for each choice, from its option's value and the recent tokens,
# which begin as the prompt's and are kept up to date.
_PROCESSORS: dict[str, Callable[[Any, deque[int]], Processor]] = {
    "repetition_penalty": _repetition_penalty,
    "presence_penalty": lambda penalty, _: lambda logits, seen, counts: (seen, logits[seen] - penalty),
    "frequency_penalty": lambda penalty, _: lambda logits, seen, counts: (seen, logits[seen] - penalty * counts),
    "logit_bias": _logit_bias,
}
# A filter returns the indices of the weights that it keeps, which must be the largest.
_FILTERS: dict[str, Callable[[Floats, Any], Indices]] = {"top_p": _nucleus, "min_p": _above}
