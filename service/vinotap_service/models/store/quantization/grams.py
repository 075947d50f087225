"""Gathers XᵀX of the activations that each projection reads, which is all that GPTQ needs of the calibration text."""

from collections.abc import Callable, Iterator

import numpy as np
import openvino as ov

from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import LOGIT_ROWS, select_logit_rows
from vinotap_service.models.runtime.stateful import StatefulSequence
from vinotap_service.models.store.quantization.corpus import PIECE_TOKENS
from vinotap_service.models.store.quantization.projections import Projection

_WIDEST_BLOCK = 2048  # wider inputs are taken as independent blocks, since time and memory grow with the square
_STRIP = 256
_LARGEST_NORM = 4  # of a token's activations, in medians


class Gram:
    """The diagonal blocks of XᵀX. Only their lower triangles are summed."""

    def __init__(self, projection: Projection) -> None:
        self._width, self._spans = projection.width, block_spans(projection)
        self._sums = [np.zeros((span.stop - span.start,) * 2, np.float32) for span in self._spans]

    def add(self, activations: Floats) -> None:
        rows = limited(activations.reshape(-1, self._width))
        for span, total in zip(self._spans, self._sums, strict=True):
            x = rows[:, span]
            for first in range(0, len(total), _STRIP):
                total[first : first + _STRIP, : first + _STRIP] += (
                    x[:, first : first + _STRIP].T @ x[:, : first + _STRIP]
                )

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        for span, total in zip(self._spans, self._sums, strict=True):
            yield span, np.where(np.tri(len(total), dtype=bool), total, total.T)


def limited(rows: Floats) -> Floats:
    """Scales down the few tokens with huge activations, such as a text's first. GPTQ would serve those alone."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    limit = _LARGEST_NORM * np.median(norms)
    return rows * (limit / np.maximum(norms, limit))[:, None] if 0 < limit < norms.max() else rows


def block_spans(projection: Projection) -> list[slice]:
    """Of about equal size, and of whole groups."""
    groups, count = projection.width // projection.group_size, -(-projection.width // _WIDEST_BLOCK)
    edges = [groups * index // count * projection.group_size for index in range(count + 1)]
    return list(map(slice, edges, edges[1:]))


def plan_passes(projections: list[Projection], room: int) -> list[slice]:
    """Runs of projections whose sums and activations fit in `room` bytes, and of one at least."""
    starts, used = [0], 0
    for index, projection in enumerate(projections):
        sums = sum((span.stop - span.start) ** 2 for span in block_spans(projection))
        needed = 4 * (sums + 2 * PIECE_TOKENS * projection.width)
        if used and used + needed > room:
            starts, used = [*starts, index], 0
        used += needed
    return list(map(slice, starts, [*starts[1:], len(projections)]))


def gather(
    family: TextFamily,
    compiler: Compiler,
    graph: ov.Model,
    projections: list[Projection],
    pieces: list[list[int]],
    advance: Callable[[int], None],
) -> list[Gram]:
    """Edits `graph`, to which the projections belong. `advance` is told of each piece's tokens."""
    graph.add_results([ov.op.Result(projection.activations()) for projection in projections])
    select_logit_rows(graph, axis=1)
    graph.validate_nodes_and_infer_types()
    compiled, grams = compiler.compile_uncached(graph), list(map(Gram, projections))
    for tokens in pieces:
        outputs = StatefulSequence(family, compiled).run(Chunk(tokens, 0, [], 1), **{LOGIT_ROWS: np.zeros(1, np.int64)})
        for gram, activations in zip(grams, outputs[-len(grams) :], strict=True):
            gram.add(activations)
        advance(len(tokens))
    return grams
