"""Where the state of recurrent layers is read and written."""

from collections.abc import Iterator
from itertools import accumulate, chain

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops

from vinotap_service.engine.runner import MAX_DRAFT_ROWS, Chunk

# A slot of zeros, from which sequences start, and one for each token of the chunks that have a draft.
EXTRA_SLOTS = 1 + 2 * MAX_DRAFT_ROWS
SUBSEQUENCES = "la.subsequence_begins"  # separate from the attention's input, which splits a draft into tokens


def separate_subsequences(graph: ov.Model) -> None:
    """Gives recurrent layers, if there are any, the input SUBSEQUENCES."""
    if any("la.past_lens" in port.get_names() for port in graph.inputs):
        own = ops.parameter([-1], np.int32, name=SUBSEQUENCES)
        own.output(0).set_names({SUBSEQUENCES})
        for port in graph.input("subsequence_begins").get_target_inputs():
            if port.get_node().get_type_name() != "PagedAttentionExtension":
                port.replace_source_output(own.output(0))
        graph.add_parameters([own])


class RecurrentSlots:
    """Slot i is block i of the recurrent cache group.

    A state cannot be rolled back, so a chunk with a draft writes each token's state to a spare slot. Those of the
    accepted tokens are then copied to their blocks.
    """

    def __init__(self, group: int, block_size: int, block_count: int) -> None:
        self.group = group
        self._block_size = block_size
        self._blank = block_count
        self._first_spare: dict[int, int] = {}  # by the id of a chunk of the last step

    def inputs(self, chunks: list[Chunk]) -> dict[str, NDArray[np.int32]]:
        size, spare, slots = self._block_size, self._blank + 1, []
        self._first_spare.clear()
        for chunk in chunks:
            # The slot to read, then one to write at each multiple of the interval and at the end.
            blocks = chunk.tables[self.group]
            read = blocks[(chunk.start - 1) // size] if chunk.start else self._blank
            if chunk.drafted:
                self._first_spare[id(chunk)] = spare
                slots.append([read, *range(spare, spare := spare + len(chunk.tokens))])
            else:
                slots.append([read, *blocks[chunk.start // size : (chunk.start + len(chunk.tokens) - 1) // size + 1]])
        return {
            "la.block_indices": np.fromiter(chain.from_iterable(slots), np.int32),
            "la.block_indices_begins": np.array([0, *accumulate(map(len, slots))], np.int32),
            SUBSEQUENCES: np.array([0, *accumulate(len(chunk.tokens) for chunk in chunks)], np.int32),
            "la.past_lens": np.array([chunk.start for chunk in chunks], np.int32),
            "la.cache_interval": np.array([1 if chunk.drafted else size for chunk in chunks], np.int32),
        }

    def copies_to_keep(self, chunk: Chunk, count: int) -> Iterator[tuple[int, int]]:
        """The (spare slot, block) copies that keep the chunk's first `count` tokens."""
        for offset in range(count):
            block, place = divmod(chunk.start + offset, self._block_size)
            if offset == count - 1 or place == self._block_size - 1:
                yield self._first_spare[id(chunk)] + offset, chunk.tables[self.group][block]
