"""Whisper's encoder. On a CPU each layer is a graph of its own, since a whole pass can take many seconds."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from vinotap_service.engine.logprobs import Floats
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import nodes_of, read_graph
from vinotap_service.models.runtime.inference import run
from vinotap_service.models.runtime.kernels.fusion import fuse, replace_products
from vinotap_service.models.speech.features import FRAMES
from vinotap_service.models.store.folder import ModelFolder

ENCODER_GRAPH = "openvino_encoder_model.xml"
POSITIONS = FRAMES // 2


class Encoder:
    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        def fix_shapes(graph: ov.Model) -> None:
            graph.reshape([1, folder.config["num_mel_bins"], FRAMES])

        if compiler.device == "CPU":
            fix_shapes(graph := read_graph(compiler.core, folder.path / ENCODER_GRAPH))
            pieces = [compile_piece(piece, compiler) for piece in _split_into_layers(graph)]
        else:
            pieces = [compiler.compile(ENCODER_GRAPH, fix_shapes)]
        self._requests = [piece.create_infer_request() for piece in pieces]
        # Each piece reads one of two buffers and writes the other.
        buffers = [ov.Tensor(ov.Type.f32, [1, POSITIONS, folder.config["d_model"]]) for _ in range(2)]
        for index, request in enumerate(self._requests):
            request.set_output_tensor(buffers[index % 2])
            if index:
                request.set_input_tensor(buffers[1 - index % 2])
        self.states = self._requests[-1].get_output_tensor()  # the result of `run`

    def run(self, features: Floats) -> Iterator[None]:
        self._requests[0].set_input_tensor(ov.Tensor(features))
        for request in self._requests:
            run(request)
            yield


def compile_piece(graph: ov.Model, compiler: Compiler) -> ov.CompiledModel:
    """For a graph of fixed shapes, with a row for each of the encoder's positions."""
    if compiler.kernels:
        fuse(graph, compiler.kernels, {}, POSITIONS, context=0)
        replace_products(graph, compiler.kernels)
    return compiler.compile_uncached(graph)


def _split_into_layers(graph: ov.Model) -> Iterator[ov.Model]:
    """The convolutions, and then each layer. A layer has two norms, and one more follows the last layer."""
    for node in nodes_of(graph, "ShapeOf"):  # some exports pass shapes from layer to layer
        shape = np.array(list(node.get_input_shape(0)), node.get_element_type().to_dtype())
        node.output(0).replace(ops.constant(shape).output(0))
    cuts = [norm.input_value(0) for norm in nodes_of(graph, "MVN")[:-1:2]]
    for start, end in pairwise([graph.get_parameters()[0].output(0), *cuts, graph.get_results()[0].input_value(0)]):
        parameter = ops.parameter(start.get_shape(), np.float32)
        for reader in start.get_target_inputs():
            reader.replace_source_output(parameter.output(0))
        yield ov.Model([end], [parameter]).clone()
