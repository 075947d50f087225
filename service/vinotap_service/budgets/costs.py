"""What a step and an image cost, learnt while serving."""

import math
import time
from collections.abc import Iterable
from itertools import product
from operator import mul

from vinotap_service.engine.pacing import Span
from vinotap_service.engine.runner import Chunk, Runner, tables_for

_SLOWDOWN_RATE, _SHAPE_RATE, _IMAGE_RATE = 0.1, 0.05, 0.3
_TYPICAL_LENGTH = 256
_PROBES, _PROBES_OF_SEVERAL = 3, 7


def _features(spans: Iterable[Span]) -> list[float]:
    """Whether a step has one row or several, its sequences, its rows, and decode and prefill attention lengths."""
    sequences = rows = decode_attention = prefill_attention = 0
    for start, length in spans:
        sequences, rows = sequences + 1, rows + length
        if length == 1:
            decode_attention += start
        else:
            prefill_attention += length * (start + length // 2)
    return [rows == 1, rows > 1, sequences, rows, decode_attention, prefill_attention]


class CostModel:
    """Implements the engine's Costs. The engine's thread updates it, and any thread may read it.

    A step is a weighted sum of features, with weights for each variant, times a slowdown that all variants share. So
    when the machine slows down, an idle variant does not come to look fast.
    """

    def __init__(self) -> None:
        self.work_seconds = 0.0  # total work, as if on the base model, without per-step overhead
        self._weights: dict[str, list[float]] = {}
        self._slowdown = 1.0
        self._image_token = 0.0

    def probe(self, runner: Runner, variants: list[str]) -> None:
        """Gives each variant its first weights. It writes to block 0, so it must come before any request."""
        lengths = (1, 2, runner.block_size)
        best = dict.fromkeys(product(lengths, variants), math.inf)
        # Variants take turns, or a slow moment would be blamed on one of them. The first run of a shape is slow too.
        for _, (length, variant) in product(range(_PROBES_OF_SEVERAL if variants[1:] else _PROBES), best):
            began = time.monotonic()
            runner.run([Chunk([0] * length, 0, tables_for(runner, [0]), 1, variant=variant)])
            best[length, variant] = min(best[length, variant], time.monotonic() - began)
        for variant in variants:
            lone, pair, block = (best[length, variant] for length in lengths)
            row = max(block - pair, block / 4) / runner.block_size
            steps = [max(lone - row, lone / 2), max(pair - 2 * row, pair / 2)]
            # The attention weights start as measured on a small Llama, and are then learnt.
            self._weights[variant] = [*steps, row / 4, row, row / 200, row / 1400]

    def step(self, variant: str, spans: Iterable[Span]) -> float:
        return self._slowdown * float(sum(map(mul, self._weights.get(variant, ()), _features(spans))))

    def prompt(self, variant: str, start: int, length: int, step_tokens: int) -> float:
        cuts = range(start, start + length, step_tokens)
        return sum(self.step(variant, [(cut, min(step_tokens, start + length - cut))]) for cut in cuts)

    def picture(self, tokens: int) -> float:
        return self._image_token * tokens

    def summary(self, variant: str) -> tuple[float, float]:
        """The seconds per token of one sequence's decode, and of a prefill."""
        return self.step(variant, [(_TYPICAL_LENGTH, 1)]), self.step(variant, [(0, _TYPICAL_LENGTH)]) / _TYPICAL_LENGTH

    def observe_step(self, variant: str, spans: list[Span], seconds: float) -> None:
        if variant not in self._weights:
            return
        features, weights, predicted = _features(spans), self._weights[variant], self.step(variant, spans)
        surprise = min(max(seconds / predicted, 0.5), 2) - 1  # bounded, since one stall says little
        # Each weight is corrected by its share of the prediction, so none can turn negative.
        shares = [
            self._slowdown * weight * feature / predicted for weight, feature in zip(weights, features, strict=True)
        ]
        self._weights[variant] = [
            w * (1 + _SHAPE_RATE * share * surprise) for w, share in zip(weights, shares, strict=True)
        ]
        self._slowdown *= 1 + _SLOWDOWN_RATE * surprise
        self.work_seconds += self._slowdown * sum(map(mul, self._weights[""][2:], features[2:]))

    def observe_picture(self, tokens: int, seconds: float) -> None:
        known = self._image_token or seconds / tokens
        self._image_token = known + _IMAGE_RATE * (seconds / tokens - known)
        self.work_seconds += seconds
