"""Finds the int4 matrix products of a graph, and reads and writes their weights in NNCF's format."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops

from vinotap_service.engine.logprobs import Floats
from vinotap_service.models.runtime.graph import first_inputs, nodes_of
from vinotap_service.models.store.quantization.gptq import Quantized


@dataclass(frozen=True, slots=True)
class Projection:
    """A MatMul whose weight is (codes - zero points) * scales, each of them a constant."""

    node: ov.Node
    codes: ov.Node
    zero_points: ov.Node
    scales: ov.Node

    @property
    def outputs_first(self) -> bool:
        """The codes are then [outputs, groups, group size], and otherwise [groups, group size, outputs]."""
        return bool(self.node.get_attributes()["transpose_b"])

    @property
    def width(self) -> int:
        """The number of inputs."""
        return int(self.node.get_input_shape(1)[self.outputs_first])

    @property
    def group_size(self) -> int:
        return int(self.codes.get_output_shape(0)[1 + self.outputs_first])

    @property
    def size(self) -> int:
        return int(math.prod(self.codes.get_output_shape(0)))

    def activations(self) -> ov.Output:
        """[..., tokens, inputs]. It may add a node to the graph."""
        value = self.node.input_value(0)
        if not self.node.get_attributes()["transpose_a"]:
            return value
        *batch, inputs, tokens = range(len(value.get_partial_shape()))
        return ops.transpose(value, ops.constant([*batch, tokens, inputs])).output(0)

    def read(self, original: ov.Node, inputs: slice) -> Floats:
        """[inputs, outputs] of the weight that `original`, this MatMul before compression, has."""
        stored = _constant_behind(original.input_value(1).get_node()).data
        weight: Floats = _transposed(stored[:, inputs]) if self.outputs_first else stored[inputs]
        return weight.astype(np.float32)

    def write(self, quantized: Quantized) -> None:
        parts: tuple[NDArray[Any], ...] = quantized
        for old, values in zip((self.codes, self.zero_points, self.scales), parts, strict=True):
            tensor = ov.Tensor(old.get_element_type(), old.get_output_shape(0))
            flat = (_transposed(values) if self.outputs_first else values).ravel()
            tensor.data.reshape(-1)[:] = _packed(flat) if tensor.element_type == ov.Type.u4 else flat
            new = ops.constant(tensor, shared_memory=False)
            new.set_friendly_name(old.get_friendly_name())
            old.output(0).replace(new.output(0))


def projections_by_input(graph: ov.Model) -> list[list[Projection]]:
    """Those that read the same activations are together. Experts, which are stacks of matrices, are left out."""
    readers: dict[tuple[ov.Output, bool], list[Projection]] = defaultdict(list)
    for node in nodes_of(graph, "MatMul"):
        if projection := _as_projection(node):
            readers[node.input_value(0), node.get_attributes()["transpose_a"]].append(projection)
    return list(readers.values())


def count_int4_weights(graph: ov.Model) -> int:
    """Codes are what zero points are subtracted from."""
    codes = {_constant_behind(node) for node in nodes_of(graph, "Subtract")}
    return sum(math.prod(node.get_output_shape(0)) for node in codes if _is_int4(node))


def _as_projection(node: ov.Node) -> Projection | None:
    weight = node.input_value(1).get_node()
    chain = [weight, *first_inputs(weight)]
    kinds = [one.get_type_name() for one in chain]
    is_plain = [kind for kind in kinds if kind != "Convert"] == ["Reshape", "Multiply", "Subtract", "Constant"]
    if not is_plain or not _is_int4(chain[-1]) or len(node.get_input_shape(1)) != 2:
        return None
    zero_points, scales = (chain[kinds.index(kind)].input_value(1).get_node() for kind in ("Subtract", "Multiply"))
    return Projection(node, chain[-1], _constant_behind(zero_points), _constant_behind(scales))


def _is_int4(node: ov.Node) -> bool:
    return bool(node.get_type_name() == "Constant" and node.get_element_type() == ov.Type.u4)


def _constant_behind(node: ov.Node) -> ov.Node:
    return [node, *first_inputs(node)][-1]


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """In strips, which is several times as fast as all at once."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for first in range(0, len(matrix), 32):
        result[:, first : first + 32] = matrix[first : first + 32].T
    return result


def _packed(values: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Two to a byte, the first in its low half."""
    even = np.pad(values, (0, len(values) % 2))
    return even[0::2] | even[1::2] << np.uint8(4)
