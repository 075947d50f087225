"""Lowers the inner rank of gated feed-forward layers, by editing their weights in the graph.

A layer is a sum of rank-one terms, one for each inner unit. The units that matter least are dropped, and the down
projection is refitted so that the rest make up for them.
"""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops

from vinotap_service.engine.logprobs import Floats

_ACTIVATIONS = {"Swish", "Gelu"}
_DAMPING = 0.01
_GROUP_SIZES = (128, 64, 32, 16, 8)


@dataclass(frozen=True, slots=True)
class FeedForward:
    gate: ov.Node
    up: ov.Node
    down: ov.Node

    @property
    def width(self) -> int:
        return int(self.down.get_input_partial_shape(1)[1].get_length())


def feed_forwards(graph: ov.Model) -> list[FeedForward]:
    """Each down(activation(gate(x)) * up(x)), in order."""
    found = []
    for down in filter(_is_projection, graph.get_ordered_ops()):
        if (product := _source(down)).get_type_name() == "Multiply":
            for activation, up in (_source(product), _source(product, 1)), (_source(product, 1), _source(product)):
                gate = _source(activation) if activation.get_type_name() in _ACTIVATIONS else None
                if gate is not None and _is_projection(gate) and _is_projection(up):
                    found.append(FeedForward(gate, up, down))
    return found


def order_units(down: Floats, gram: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The units, most needed first, and the damped `gram`, which is XᵀX of the layer's inner activations."""
    damped = gram.copy()
    damped[np.diag_indices_from(damped)] += _DAMPING * np.median(damped.diagonal())
    return np.argsort(-np.square(down).sum(axis=0) / np.linalg.inv(damped).diagonal(), kind="stable"), damped


def reduce(layer: FeedForward, kept: NDArray[np.intp], damped: NDArray[np.float64]) -> None:
    gate, up, down = map(read_weight, (layer.gate, layer.up, layer.down))
    refitted = np.linalg.solve(damped[np.ix_(kept, kept)], damped[kept] @ down.T).T.astype(np.float32)
    for projection, weight in (layer.gate, gate[kept]), (layer.up, up[kept]), (layer.down, refitted):
        _write_weight(projection, np.ascontiguousarray(weight))


def read_weight(projection: ov.Node) -> Floats:
    """[outputs, inputs]."""
    weight: Floats = _evaluate(projection.input_value(1).get_node())
    return weight


def _evaluate(node: ov.Node) -> Floats:
    kind, shape = node.get_type_name(), tuple(node.get_output_shape(0))
    if kind == "Constant":
        wide = ov.Tensor(ov.Type.f32, ov.Shape(shape))
        ops.convert(node, np.float32).evaluate([wide], [node.get_tensor_view()])
        return np.array(wide.data)
    value = _evaluate(_source(node))
    if kind in ("Subtract", "Multiply"):
        return value - _evaluate(_source(node, 1)) if kind == "Subtract" else value * _evaluate(_source(node, 1))
    return value.reshape(shape)


def _write_weight(projection: ov.Node, weight: Floats) -> None:
    """In the format of the weight that it replaces."""
    port = _stored_port(projection)
    stored = port.get_source_output().get_node()
    kind = stored.get_element_type()
    if kind.is_real():  # keep its Convert nodes, whose attributes keep it compressed
        port.replace_source_output(ops.constant(weight, kind).output(0))
        return
    rows, columns = weight.shape
    *_, group = stored.get_output_shape(0)
    grouped = len(stored.get_output_shape(0)) == 3
    group = next((size for size in _GROUP_SIZES if size <= group and columns % size == 0), 0) if grouped else 0
    values, levels = weight.reshape(rows, -1, group) if group else weight, 15 if kind.bitwidth == 4 else 255
    low, high = np.minimum(values.min(-1, keepdims=True), 0), np.maximum(values.max(-1, keepdims=True), 0)
    scale = np.maximum((high - low) / levels, 1e-7).astype(np.float16)
    zero = np.clip(np.round(-low / scale), 0, levels)
    codes, zeros = (
        ops.convert(ops.constant(part.astype(np.uint8), ov.Type.u4 if levels == 15 else ov.Type.u8), np.float16)
        for part in (np.clip(np.round(values / scale) + zero, 0, levels), zero)
    )
    restored = ops.multiply(ops.subtract(codes, zeros), ops.constant(scale))
    restored = ops.reshape(restored, ops.constant([rows, columns]), special_zero=False) if group else restored
    projection.input(1).replace_source_output(ops.convert(restored, np.float32).output(0))


def _stored_port(projection: ov.Node) -> ov.Input:
    port = projection.input(1)
    while (node := port.get_source_output().get_node()).get_input_size():
        port = node.input(0)
    return port


def _is_projection(node: ov.Node) -> bool:
    if node.get_type_name() != "MatMul" or node.get_attributes() != {"transpose_a": False, "transpose_b": True}:
        return False
    return bool(_stored_port(node).get_source_output().get_node().get_type_name() == "Constant")


def _source(node: ov.Node, index: int = 0) -> ov.Node:
    return node.input_value(index).get_node()
