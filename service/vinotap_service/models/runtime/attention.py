"""The inputs that tell attention layers where their blocks are. Sliding-window layers get a set of their own."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import openvino as ov

from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.sliding_window import SlidingWindowSpec
from vinotap_service.engine.runner import Chunk
from vinotap_service.models.runtime.graph import Inputs, new_input, nodes_of

# Inputs of a PagedAttention node.
SLIDING_WINDOW, TOKEN_TYPES = 10, 25
CACHES = 3, 4
_PER_GROUP = {"past_lens": 5, "block_indices": 7, "block_indices_begins": 8, "max_context_len": 12}
_WINDOW_PREFIX = "window."


@dataclass(frozen=True, slots=True)
class Windows:
    tensors: frozenset[str]  # the names of the cache tensors that only sliding-window layers read
    width: int  # of the widest


def window_of(node: ov.Node) -> int:
    """0 for full attention, and for a window that is not a constant."""
    source = node.input_value(SLIDING_WINDOW)
    values = ov.Tensor(source.get_element_type(), [])
    try:
        is_constant = ov.Model([source], []).evaluate([values], [])
    except RuntimeError:  # it depends on an input
        return 0
    return int(values.data.item()) if is_constant else 0


def separate_windows(graph: ov.Model, context: int) -> Windows:
    """Gives the layers whose window is shorter than the context a block table of their own."""
    readers: dict[tuple[str, ...], list[ov.Node]] = defaultdict(list)  # layers may share their cache tensors
    for node in nodes_of(graph, "PagedAttentionExtension"):
        readers[tuple(node.input_value(index).get_any_name() for index in CACHES)].append(node)
    sliding = {names: nodes for names, nodes in readers.items() if all(0 < window_of(one) < context for one in nodes)}
    nodes = list(chain(*sliding.values()))
    for name, index in _PER_GROUP.items() if nodes else ():
        own = new_input(graph, _WINDOW_PREFIX + name, graph.input(name).get_partial_shape(), np.int32)
        for node in nodes:
            node.input(index).replace_source_output(own)
    return Windows(frozenset(chain(*sliding)), max(map(window_of, nodes), default=0))


def attention_inputs(chunks: list[Chunk], groups: dict[int, CacheSpec], block_size: int, least: int) -> Inputs:
    """With `least` sequences, every decode uses the same of the CPU's three kernels, whatever shares its step.

    The kernels round differently, which with 8-bit activations can change a token. Splitting drafts into tokens
    avoids the prefill kernel, and padding with empty sequences avoids that for fewer sequences than threads.
    """
    spans: list[tuple[int, int, Chunk]] = []
    for chunk in chunks:
        if chunk.drafted and least:
            spans += [(chunk.start + offset, 1, chunk) for offset in range(len(chunk.tokens))]
        else:
            spans.append((chunk.start, len(chunk.tokens), chunk))
    spans += [(0, 0, chunks[0])] * (least - len(spans))
    inputs: Inputs = {"subsequence_begins": np.array([0, *accumulate(length for _, length, _ in spans)], np.int32)}
    for group, spec in groups.items():
        tables, past, longest = [], [], 0
        for start, length, chunk in spans:
            # Positions are already rotated into the keys, so a sequence may seem to begin at its window's first block.
            first = spec.first_needed(start) // block_size
            tables.append(chunk.tables[group][first : -(-(start + length) // block_size)])
            past.append(start - first * block_size)
            longest = max(longest, past[-1] + length)
        prefix = _WINDOW_PREFIX * isinstance(spec, SlidingWindowSpec)
        inputs[prefix + "past_lens"] = np.array(past, np.int32)
        inputs[prefix + "block_indices"] = np.fromiter(chain.from_iterable(tables), np.int32)
        inputs[prefix + "block_indices_begins"] = np.array([0, *accumulate(map(len, tables))], np.int32)
        inputs[prefix + "max_context_len"] = np.array(longest, np.int32)
    return inputs
