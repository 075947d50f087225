"""A compiled language graph."""

from pathlib import Path

import numpy as np
import openvino as ov

from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.attention import separate_windows
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import LOGIT_ROWS, Inputs, make_paged
from vinotap_service.models.runtime.inference import run
from vinotap_service.models.runtime.joining import join_projections
from vinotap_service.models.runtime.kernels.fusion import SAMPLE_TOKENS, fuse, replace_products
from vinotap_service.models.runtime.kv_cache import KvCache
from vinotap_service.models.runtime.positions import LongRope, connect_positions
from vinotap_service.models.runtime.recurrent import restore_value_heads, separate_subsequences
from vinotap_service.models.variants.adapters import Adapters


class Program:
    """On OpenVINO's kernels a small model gets a second, static graph, which makes one-token steps a sixth faster."""

    def __init__(
        self,
        family: TextFamily,
        compiler: Compiler,
        filename: str | Path,
        context: int,
        adapters: Adapters,
        vocabulary: int | None,
    ) -> None:
        self._compiler = compiler
        self._graph: ov.Model | None = None
        self._lone: ov.InferRequest | None = None

        def edit(graph: ov.Model) -> None:
            adapters.edit(graph)
            family.repair_stateful(graph)
            make_paged(graph)
            connect_positions(graph)
            if long_rope := LongRope.of(family.config):
                long_rope.choose_per_token(graph)
            family.repair_paged(graph)
            self.windows = separate_windows(graph, context)
            separate_subsequences(graph)
            restore_value_heads(graph)
            graph.validate_nodes_and_infer_types()
            if compiler.kernels:
                _use_kernels(graph, family, compiler, context, vocabulary)
            elif compiler.is_small(filename):
                join_projections(graph)
                self._graph = graph

        self.compiled = compiler.compile(filename, edit, adapters.digest)
        self._request = self.compiled.create_infer_request()

    def attach(self, cache: KvCache, one_token: Inputs) -> None:
        """`one_token` is a sample of a step with one token."""
        cache.attach(self._request)
        if self._graph is not None:
            fixed = (name for name in one_token if not name.endswith("block_indices"))
            self._graph.reshape({name: list(one_token[name].shape) for name in fixed})
            self._lone = self._compiler.compile_uncached(self._graph).create_infer_request()
            cache.attach(self._lone)
        self._graph = None

    def run(self, inputs: Inputs) -> Floats:
        alone = inputs["position_ids"].shape[-1] == len(inputs[LOGIT_ROWS]) == 1
        request = self._lone if alone and self._lone else self._request
        for name, value in inputs.items():
            request.set_tensor(name, ov.Tensor(value))
        run(request)
        logits: Floats = request.get_output_tensor(0).data
        return logits


def _use_kernels(graph: ov.Model, family: TextFamily, compiler: Compiler, context: int, vocabulary: int | None) -> None:
    assert compiler.kernels
    sample = Chunk([0] * SAMPLE_TOKENS, 0, [], 1)
    inputs = {**family.embed(np.array(sample.tokens), []), "position_ids": family.position_ids([sample])}
    shapes = {name: value.shape for name, value in inputs.items()}
    has_halves = compiler.config["KV_CACHE_PRECISION"] == "f16"  # the only cache that native attention has
    fuse(graph, compiler.kernels, shapes, SAMPLE_TOKENS, context if has_halves else 0)
    replace_products(graph, compiler.kernels, vocabulary)
