"""GPTQ (Frantar et al., 2022): rounds one input's weights at a time, and lets the later inputs make up for the error.

Weights are [inputs, outputs] here, so that each step works on one contiguous row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.logprobs import Floats

_TOP = 15  # the largest code
_DAMPING = 0.1  # of each input's own energy; a share of the mean would let a few huge activations drown all others
_SHRINKS = np.linspace(1.04, 0.74, 16, dtype=np.float32)  # the scales to try, relative to that of a group's full range
_LEAST_SCALE = 2.0**-23  # float16 holds it exactly
_PANEL, _STRIP = 256, 16  # inputs whose errors are passed on in one matrix product
_SEARCH_OUTPUTS = 1024  # so that the search stays in the L2 cache


class Quantized(NamedTuple):
    """A weight is (code - zero point) * scale."""

    codes: NDArray[np.uint8]  # [inputs, outputs]
    zero_points: NDArray[np.uint8]  # [groups, outputs]
    scales: NDArray[np.float16]  # [groups, outputs]


class Feedback(NamedTuple):
    """What GPTQ needs to know of a block of inputs. All projections that read them share it."""

    order: NDArray[np.intp]  # the most active input first, while the most others are left to make up for it
    shares: Floats  # [i, j], by place in `order`: how much of the earlier input j's error input i takes on
    costs: Floats  # of each input's squared rounding error, once the later ones have made up for it

    @classmethod
    def of(cls, gram: Floats) -> "Feedback":
        """`gram` is XᵀX of the inputs. Factoring it as LᵀDL gives GPTQ's updates without an inverse (as in LDLQ)."""
        damped = gram.diagonal() + damping(gram)
        rising = np.argsort(damped, kind="stable")
        matrix = gram[rising].take(rising, axis=1)
        np.fill_diagonal(matrix, damped[rising])
        factor = np.linalg.cholesky(matrix)
        costs = np.empty(len(gram), np.float32)
        costs[rising] = np.square(factor.diagonal())
        shares = np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T)
        return cls(rising[::-1], shares, costs / costs.max())


def damping(gram: Floats) -> Floats:
    """What is added to the diagonal, so that chance correlations count less. An input that was never used gets some."""
    energy = gram.diagonal()
    added: Floats = _DAMPING * energy + np.float32(1e-3 * np.median(energy) or 1e-6 * energy.max() or 1)
    return added


def quantize(weight: Floats, feedback: Feedback, group_size: int) -> Quantized:
    zero_points, scales = _choose_grids(weight, feedback.costs, group_size)
    lowest, highest, inverse = -zero_points, _TOP - zero_points, 1 / scales
    order, shares, _ = feedback
    # Each row turns from its weights into their errors, once it is rounded.
    errors, codes = weight[order], np.empty(weight.shape, np.uint8)
    for panel in _spans(0, len(order), _PANEL):
        targets = errors[panel] + shares[panel, : panel.start] @ errors[: panel.start]
        for strip in _spans(panel.start, panel.stop, _STRIP):
            rows = targets[strip.start - panel.start : strip.stop - panel.start]
            rows += shares[strip, panel.start : strip.start] @ errors[panel.start : strip.start]
            for at, row in enumerate(rows, strip.start):
                group = order[at] // group_size
                row += shares[at, strip.start : at] @ errors[strip.start : at]
                steps = _round(row * inverse[group], lowest[group], highest[group])
                codes[order[at]] = steps + zero_points[group]
                errors[at] -= steps * scales[group]
    return Quantized(codes, zero_points.astype(np.uint8), scales.astype(np.float16))


def _choose_grids(weight: Floats, costs: Floats, group_size: int) -> tuple[Floats, Floats]:
    """Each group's zero points and scales."""
    grids = np.empty((2, len(weight) // group_size, weight.shape[1]), np.float32)
    for group, inputs in enumerate(_spans(0, len(weight), group_size)):
        for outputs in _spans(0, weight.shape[1], _SEARCH_OUTPUTS):
            grids[:, group, outputs] = _search(np.ascontiguousarray(weight[inputs, outputs]), costs[inputs])
    return grids[0], grids[1]


def _search(values: Floats, costs: Floats) -> Floats:
    """For each output, the zero point and the scale with the least rounding error, weighted by `costs`."""
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    scales = np.maximum(_SHRINKS[:, None] * (high - low) / _TOP, _LEAST_SCALE).astype(np.float16).astype(np.float32)
    zero_points = np.clip(np.rint((_TOP - (low + high) / scales) / 2), 0, _TOP)
    losses, exact, error = np.empty_like(scales), np.empty_like(values), np.empty_like(values)
    for loss, scale, zero_point in zip(losses, scales, zero_points, strict=True):
        np.multiply(values, 1 / scale, out=exact)
        _round(exact, -zero_point, _TOP - zero_point, out=error)
        error -= exact
        loss[:] = costs @ np.square(error, out=error)
    best = (losses * np.square(scales)).argmin(axis=0)
    chosen: Floats = np.stack([zero_points, scales])[:, best, np.arange(len(best))]
    return chosen


def _round(values: Floats, lowest: Floats, highest: Floats, out: Floats | None = None) -> Floats:
    steps: Floats = np.rint(values, out=out)
    np.maximum(steps, lowest, out=steps)  # the two are several times as fast as np.clip
    np.minimum(steps, highest, out=steps)
    return steps


def _spans(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
