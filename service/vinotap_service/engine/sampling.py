"""Picks a token from a row of logits: bias and penalties, temperature, top-k, top-p, min-p, then a draw."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.logprobs import Floats, peak_of, top_indices

Indices = NDArray[np.intp]

# Dividing by less than this overflows, and would pick the likeliest token anyway.
GREEDY_BELOW = 1e-5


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


class Sampler:
    """The sampling state of one choice. It outlives preemption, so a recomputed sequence goes on as it would have."""

    def __init__(self, sampling: Sampling, prompt: list[int], choice: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, choice])
        self._prompt = np.unique(prompt if sampling.repetition_penalty != 1 else []).astype(np.intp)
        self._generated: Counter[int] = Counter()
        self._biased = np.fromiter(sampling.logit_bias.keys(), np.intp)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)

    def pick(self, logits: Floats) -> int:
        """Samples a token. Leaves `logits` as they are."""
        adjusted = self.adjust(logits)
        if self._sampling.temperature >= GREEDY_BELOW:
            return self.draw(*candidates(adjusted, self._sampling))
        token = int(adjusted.argmax())
        peak_of(adjusted[token : token + 1])  # argmax prefers NaN
        return token

    def count(self, token: int) -> None:
        """Notes a token of the reply, for the penalties."""
        self._generated[token] += 1

    def adjust(self, logits: Floats) -> Floats:
        """The logits after the penalties and the bias."""
        sampling = self._sampling
        penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        if not penalised and not sampling.logit_bias:
            return logits
        logits = logits.copy()
        generated = np.fromiter(self._generated.keys(), np.intp)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.concatenate([self._prompt, generated])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        counts = np.fromiter(self._generated.values(), np.float32)
        logits[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[self._biased] += self._bias
        return logits

    def draw(self, tokens: Indices | None, weights: Floats) -> int:
        # An exponential race. Unlike a walk along the cumulative sum, it rarely changes its winner when batching
        # changes the logits' last bits, provided that a token's noise does not depend on the other candidates.
        if tokens is None or self._sampling.seed is None:
            noise = self._random.standard_exponential(len(weights), np.float32)
        else:
            noise = _exponential_noise(tokens, self._random.bit_generator.random_raw())
        winner = int((weights / np.maximum(noise, np.float32(1e-30))).argmax())
        return winner if tokens is None else int(tokens[winner])


def _exponential_noise(tokens: Indices, key: int) -> Floats:
    """By SplitMix64, whose nth value needs none of those before it."""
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
    for keep, setting, off in ((_nucleus, sampling.top_p, 1), (_above, sampling.min_p, 0)):
        if setting != off:
            kept = keep(weights, setting)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    return tokens, weights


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
