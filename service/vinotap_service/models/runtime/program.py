"""A compiled language graph."""

from pathlib import Path
from typing import Any

import openvino as ov
from numpy.typing import NDArray

from vinotap_service.engine.logprobs import Floats
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import LOGIT_ROWS, make_paged
from vinotap_service.models.runtime.joining import join_projections
from vinotap_service.models.runtime.kv_cache import KvCache
from vinotap_service.models.runtime.recurrent import separate_subsequences

Inputs = dict[str, NDArray[Any]]


class Program:
    """A small model gets a second graph with static shapes, which makes one-token steps a sixth faster."""

    def __init__(self, family: TextFamily, compiler: Compiler, filename: str | Path) -> None:
        self._compiler = compiler
        self._graph: ov.Model | None = None
        self._lone: ov.InferRequest | None = None

        def edit(graph: ov.Model) -> None:
            make_paged(graph)
            family.repair_paged(graph)
            separate_subsequences(graph)
            graph.validate_nodes_and_infer_types()
            if compiler.is_small(filename):
                join_projections(graph)
                self._graph = graph

        self.compiled = compiler.compile(filename, edit)
        self._request = self.compiled.create_infer_request()

    def attach(self, cache: KvCache, one_token: Inputs | None) -> None:
        """`one_token` is a sample of a step with one token, or None to go without the second graph."""
        cache.attach(self._request)
        if self._graph is not None and one_token:
            self._graph.reshape({name: list(one_token[name].shape) for name in one_token.keys() - {"block_indices"}})
            self._lone = self._compiler.compile_uncached(self._graph).create_infer_request()
            cache.attach(self._lone)
        self._graph = None

    def run(self, inputs: Inputs) -> Floats:
        alone = inputs["position_ids"].shape[-1] == len(inputs[LOGIT_ROWS]) == 1
        request = self._lone if alone and self._lone else self._request
        for name, value in inputs.items():
            request.set_tensor(name, ov.Tensor(value))
        # Unlike `infer`, this does not copy the logits.
        request.start_async()
        request.wait()
        logits: Floats = request.get_output_tensor(0).data
        return logits
