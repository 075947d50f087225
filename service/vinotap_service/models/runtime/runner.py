"""Runs the engine's steps on OpenVINO's paged attention."""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.models.capabilities import Capability
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.attention import attention_inputs
from vinotap_service.models.runtime.cache_sizes import LONGEST_CHUNK, CacheShape
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import LOGIT_ROWS, Inputs
from vinotap_service.models.runtime.kv_cache import KvCache
from vinotap_service.models.runtime.positions import LONG_CONTEXT, LongRope
from vinotap_service.models.runtime.program import Program
from vinotap_service.models.runtime.recurrent import recurrent_inputs
from vinotap_service.models.variants.adapters import Adapters

SizeCache = Callable[[CacheShape], tuple[int, list[CacheSpec]]]  # gives the longest sequence, and the groups

_TEXT = frozenset({Capability.GENERATE, Capability.BATCHING, Capability.LOOKAHEAD, Capability.SCORE_PROMPT})


class PagedRunner:
    """Implements the engine's Runner."""

    engine = "paged"

    def __init__(
        self,
        family: TextFamily,
        compiler: Compiler,
        context: int,
        size_cache: SizeCache,
        adapters: Adapters,
        graph: Path,
        vocabulary: int | None = None,
    ) -> None:
        """Given `vocabulary`, the native kernels compute only the logits of that many tokens."""
        self._family, self._compiler, self._context, self._adapters = family, compiler, context, adapters
        self.image_tokens = family.image_tokens
        self.capabilities = _TEXT | {Capability.IMAGES, Capability.LOW_DETAIL} if family.image_tokens else _TEXT
        self.device = compiler.device
        self.kernels = f"native {compiler.kernels.name}" if compiler.kernels else "openvino"
        self._long_rope = LongRope.of(family.config)
        self.short_context = self._long_rope.limit if self._long_rope else sys.maxsize
        program = Program(family, compiler, graph, context, adapters, vocabulary)
        self._programs = dict.fromkeys(["", *adapters.names], program)
        compiled = program.compiled
        self.precision: str = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.vocabulary_size: int = compiled.output(0).get_partial_shape()[-1].get_length()
        self._cache = KvCache(compiler.core, compiled, compiler.device, program.windows, context)
        self.cache_shape = shape = self._cache.shape
        self.capacity, self.cache_groups = size_cache(shape)
        self.block_size, self.block_count = shape.block_size, self.cache_groups[0].block_count
        self.cache_bytes = shape.bytes_of(self.cache_groups)
        self._cache.allocate(self.cache_groups)
        self._attention = {i: spec for i, spec in enumerate(self.cache_groups) if not isinstance(spec, RecurrentSpec)}
        self.repeatable = not shape.state_bytes  # a recurrent state is updated in place
        threads: int = compiled.get_property("INFERENCE_NUM_THREADS") if self.device == "CPU" else 0
        # Writes to an 8-bit block must not run at once, and native attention needs no padding.
        is_padded = self._cache.heads and not self._cache.quantized
        self._least_sequences = padded_sequences(threads, self._cache.heads) if is_padded else 0
        self._one_token = self._inputs([Chunk([0], 0, tables_for(self, [0]), 1)])
        program.attach(self._cache, self._one_token)

    @property
    def variants(self) -> list[str]:
        return list(self._programs)

    def add_variant(self, name: str, graph: Path) -> None:
        """All variants share one KV cache."""
        self._programs[name] = Program(self._family, self._compiler, graph, self._context, self._adapters, None)
        self._programs[name].attach(self._cache, self._one_token)

    def scheduler_config(self, wanted: SchedulerConfig) -> SchedulerConfig:
        longest = LONGEST_CHUNK if self.cache_shape.window else wanted.step_tokens
        return replace(wanted, step_tokens=min(wanted.step_tokens, longest))

    def run(self, chunks: list[Chunk]) -> Floats:
        return self._programs[chunks[0].variant].run(self._inputs(chunks)).reshape(-1, self.vocabulary_size)

    def _inputs(self, chunks: list[Chunk]) -> Inputs:
        lengths = [len(chunk.tokens) for chunk in chunks]
        begins = [0, *accumulate(lengths)]
        rows = (range(end - chunk.logit_rows, end) for chunk, end in zip(chunks, begins[1:], strict=True))
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)
        images = [
            (begin + offset, embeddings)
            for chunk, begin in zip(chunks, begins, strict=False)
            for offset, embeddings in chunk.embeddings
        ]
        inputs = {
            **self._family.embed(tokens, images),
            "position_ids": self._family.position_ids(chunks),
            **attention_inputs(chunks, self._attention, self.block_size, self._least_sequences),
            **self._adapters.inputs(chunks[0].variant),
            LOGIT_ROWS: np.fromiter(chain.from_iterable(rows), np.int64),
        }
        if isinstance(spec := self.cache_groups[-1], RecurrentSpec):
            inputs |= recurrent_inputs(chunks, len(self.cache_groups) - 1, self.block_size, zeros=spec.block_count)
        if self._long_rope:
            inputs[LONG_CONTEXT] = np.repeat([chunk.long_context for chunk in chunks], lengths)
        return inputs

    def sample_tile(self) -> Tile | None:
        return self._family.sample_tile()

    def encode(self, tile: Tile) -> Floats:
        return self._family.encode(tile)

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._cache.copy_block(group, source, target)


def padded_sequences(threads: int, heads: int) -> int:
    """How many sequences a step is padded to, so that its attention kernel does not depend on the batch.

    That kernel gives a sequence one thread for each key head. On a CPU with many more threads, speed comes first.
    """
    return threads if threads <= max(4, heads) else min(threads, 1)
