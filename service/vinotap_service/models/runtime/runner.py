"""Runs the engine's steps on OpenVINO's paged attention."""

from collections.abc import Callable
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.models.capabilities import Capability
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import LOGIT_ROWS
from vinotap_service.models.runtime.kv_cache import KvCache
from vinotap_service.models.runtime.program import Inputs, Program
from vinotap_service.models.runtime.recurrent import RecurrentSlots

_TEXT = frozenset({Capability.GENERATE, Capability.BATCHING, Capability.LOOKAHEAD, Capability.SCORE_PROMPT})


class PagedRunner:
    """Implements the engine's Runner. `count_blocks` is given a block's bytes and tokens, and sizes the cache."""

    engine = "paged"

    def __init__(
        self, family: TextFamily, compiler: Compiler, count_blocks: Callable[[int, int], int], tuned: bool = True
    ) -> None:
        self._family = family
        self._compiler = compiler
        self.image_tokens = family.image_tokens
        self.capabilities = _TEXT | {Capability.IMAGES, Capability.LOW_DETAIL} if family.image_tokens else _TEXT
        self.device = compiler.device
        self._programs = {"": (program := Program(family, compiler, family.language_graph))}
        compiled = program.compiled
        self.precision: str = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.vocabulary_size: int = compiled.output(0).get_partial_shape()[-1].get_length()
        self._cache = KvCache(compiler.core, compiled, compiler.device)
        self.block_size = self._cache.block_size
        self.block_count = count_blocks(self._cache.block_bytes, self.block_size)
        self.cache_bytes = self.block_count * self._cache.block_bytes
        self._cache.allocate(self.block_count)
        self.cache_groups = self._cache.groups
        self._slots = None
        for group, spec in enumerate(self.cache_groups):
            if isinstance(spec, RecurrentSpec):
                self._slots = RecurrentSlots(group, self.block_size, spec.block_count)
        self.repeatable = self._slots is None  # a recurrent state is updated in place
        steady = self.device == "CPU" and not self._cache.quantized  # writes to an 8-bit block must not run at once
        self._least_sequences: int = compiled.get_property("INFERENCE_NUM_THREADS") if steady else 0
        self._one_token = self._inputs([Chunk([0], 0, tables_for(self, [0]), 1)]) if tuned else None
        program.attach(self._cache, self._one_token)

    @property
    def variants(self) -> list[str]:
        return list(self._programs)

    def add_variant(self, name: str, graph: Path) -> None:
        """All variants share one KV cache."""
        self._programs[name] = Program(self._family, self._compiler, graph)
        self._programs[name].attach(self._cache, self._one_token)

    def scheduler_config(self, wanted: SchedulerConfig) -> SchedulerConfig:
        return wanted

    def run(self, chunks: list[Chunk]) -> Floats:
        return self._programs[chunks[0].variant].run(self._inputs(chunks)).reshape(-1, self.vocabulary_size)

    def _inputs(self, chunks: list[Chunk]) -> Inputs:
        begins = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        rows = (range(end - chunk.logit_rows, end) for chunk, end in zip(chunks, begins[1:], strict=True))
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)
        images = [
            (begin + offset, embeddings)
            for chunk, begin in zip(chunks, begins, strict=False)
            for offset, embeddings in chunk.embeddings
        ]
        return {
            **self._family.embed(tokens, images),
            **(self._slots.inputs(chunks) if self._slots else {}),
            "position_ids": self._family.position_ids(chunks),
            **self._attention_inputs(chunks),
            "max_context_len": np.array(max(chunk.start + len(chunk.tokens) for chunk in chunks), np.int32),
            LOGIT_ROWS: np.fromiter(chain.from_iterable(rows), np.int64),
        }

    def _attention_inputs(self, chunks: list[Chunk]) -> Inputs:
        """Makes every decode use the same one of the CPU's three attention kernels, whatever shares its step.

        The kernels round differently, which with 8-bit activations can change a token. Splitting drafts into tokens
        avoids the prefill kernel, and padding with empty sequences avoids that for fewer sequences than threads.
        """
        spans: list[tuple[int, int, list[int]]] = []
        for chunk in chunks:
            if chunk.drafted and self._least_sequences:
                spans += [(chunk.start + offset, 1, chunk.tables[0]) for offset in range(len(chunk.tokens))]
            else:
                spans.append((chunk.start, len(chunk.tokens), chunk.tables[0]))
        spans += [(0, 0, [])] * (self._least_sequences - len(spans))
        tables = [blocks[: -(-(start + length) // self.block_size)] for start, length, blocks in spans]
        return {
            "past_lens": np.array([start for start, _, _ in spans], np.int32),
            "subsequence_begins": np.array([0, *accumulate(length for _, length, _ in spans)], np.int32),
            "block_indices": np.fromiter(chain.from_iterable(tables), np.int32),
            "block_indices_begins": np.array([0, *accumulate(map(len, tables))], np.int32),
        }

    def keep(self, chunk: Chunk, count: int) -> None:
        # Attention needs nothing: the keys and values of rejected tokens are overwritten later.
        if self._slots:
            for source, target in self._slots.copies_to_keep(chunk, count):
                self.copy_block(self._slots.group, source, target)

    def sample_tile(self) -> Tile | None:
        return self._family.sample_tile()

    def encode(self, tile: Tile) -> Floats:
        return self._family.encode(tile)

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._cache.copy_block(group, source, target)
