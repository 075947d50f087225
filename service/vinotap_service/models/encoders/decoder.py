"""Runs an embedding model that is a causal decoder. With a KV cache, it reads a long text in short steps."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.encoding import Text
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.modules import Modules
from vinotap_service.models.encoders.pooling import Pooler
from vinotap_service.models.encoders.runner import GRAPH, sample_texts
from vinotap_service.models.families import family_of
from vinotap_service.models.runtime.cache_sizes import CacheShape
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import vocabulary_projection
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import weight_bytes
from vinotap_service.models.variants.adapters import Adapters
from vinotap_service.resources import MIB


class DecoderRunner:
    """Implements the engine's EncoderRunner. Short texts and the one long text have their own blocks of the cache."""

    pads = False
    most_texts = 16

    def __init__(
        self, folder: ModelFolder, modules: Modules, options: ModelOptions, chunk_tokens: int, compiler: Compiler
    ) -> None:
        class Headless(family_of(folder)):  # type: ignore[misc]
            def repair_stateful(self, graph: ov.Model) -> None:
                super().repair_stateful(graph)
                _give_hidden_states(graph)

        def size_cache(shape: CacheShape) -> tuple[int, list[CacheSpec]]:
            self._short_blocks = chunk_tokens // shape.block_size + self.most_texts
            wanted = options.kv_cache_mb and options.kv_cache_mb * MIB
            room = wanted or compiler.free_memory(weight_bytes(folder.path)) // 2
            fitting = room // (shape.full_bytes + shape.window_bytes) - self._short_blocks
            if (long_blocks := min(fitting, -(-modules.max_length // shape.block_size))) < 1:
                raise StartupError(f"The cache of {folder.name} holds no text; raise --kv-cache-mb.")
            counts = {True: self._short_blocks + 1, False: self._short_blocks + long_blocks}
            groups = [replace(one, block_count=counts[isinstance(one, RecurrentSpec)]) for one in shape.groups(1)]
            return long_blocks * shape.block_size, groups

        family, graph = Headless(folder, compiler), folder.path / GRAPH
        self._paged = PagedRunner(family, compiler, modules.max_length, size_cache, Adapters({}), graph)
        self._pooler = Pooler(folder, modules)
        self._vocabulary = folder.text_config["vocab_size"]
        self.chunk_tokens = chunk_tokens
        self.max_length = min(modules.max_length, self._paged.capacity)
        self.cache_bytes = self._paged.cache_bytes

    def run(self, texts: list[Text]) -> Generator[None, None, Floats]:
        if len(text := texts[0]) <= self.chunk_tokens:
            return self._run_short(texts)
        rows = []
        for start in range(0, len(text), self.chunk_tokens):
            if start:
                yield
            rows.append(self._paged.run([self._chunk(text, start, self._short_blocks)]).copy())
        return self._pooler.pool(np.concatenate(rows), text.prompt_length)[None]

    def run_sample(self) -> Floats:
        length = min(self.max_length, self.chunk_tokens // 4 or 1)
        return self._run_short(sample_texts(self._vocabulary, length))

    def _run_short(self, texts: list[Text]) -> Floats:
        chunks, block = [], 0
        for text in texts:
            chunks.append(self._chunk(text, 0, block))
            block += -(-len(text) // self._paged.block_size)
        parts = np.split(self._paged.run(chunks), np.cumsum([chunk.logit_rows for chunk in chunks[:-1]], dtype=int))
        return np.stack([self._pooler.pool(rows, text.prompt_length) for rows, text in zip(parts, texts, strict=True)])

    def _chunk(self, text: Text, start: int, first_block: int) -> Chunk:
        tokens = text.tokens[start : start + self.chunk_tokens].tolist()
        blocks = list(range(first_block, first_block - (-len(text) // self._paged.block_size)))
        rows = 1 if self._pooler.needs_only_last else len(tokens)
        is_long = len(text) > self._paged.short_context
        return Chunk(tokens, start, tables_for(self._paged, blocks), rows, long_context=is_long)


def _give_hidden_states(graph: ov.Model) -> None:
    """A product with the identity takes the vocabulary projection's place, by which other edits find the end."""
    hidden = vocabulary_projection(graph).input_value(0)
    identity = np.eye(hidden.get_partial_shape()[-1].get_length(), dtype=np.float32)
    graph.get_results()[0].input(0).replace_source_output(ops.matmul(hidden, identity, False, True).output(0))
    graph.validate_nodes_and_infer_types()
