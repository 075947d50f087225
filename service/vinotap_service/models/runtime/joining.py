"""Joins the projections that read the same input, such as query, key and value, into one multiplication."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import openvino as ov
from openvino import opset13 as ops

# The operations that decompress a stored weight. Each works row by row, so stacking rows is safe.
_DECOMPRESSION = {"Convert", "Subtract", "Multiply"}


def join_projections(graph: ov.Model) -> None:
    """The results are the same. Fewer operations mean less per-operation overhead, which dominates small steps."""
    siblings: dict[object, list[ov.Node]] = defaultdict(list)
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MatMul" and (recipe := _recipe(node)):
            source = node.input_value(0)
            siblings[source.get_node().get_name(), source.get_index(), recipe].append(node)
    for projections in siblings.values():
        if len(projections) > 1:
            _join(projections)


def _recipe(projection: ov.Node) -> tuple[object, ...] | None:
    """Equal for weights that can be stacked. None unless each stored part has a row for each output."""
    if projection.get_attributes() != {"transpose_a": False, "transpose_b": True}:
        return None
    shape, recipe = projection.get_input_partial_shape(1), []
    for port in _weight_ports(projection.input(1)):
        node = port.get_source_output().get_node()
        if shape.is_dynamic or len(node.output(0).get_target_inputs()) > 1:
            return None
        if node.get_type_name() in _DECOMPRESSION:
            recipe.append((node.get_type_name(), node.get_element_type().get_type_name(), ()))
        elif node.get_type_name() == "Constant" and node.get_element_type().bitwidth >= 8:
            [rows, *rest] = list(node.get_output_shape(0)) or [0]
            if rows != shape[0].get_length() or len(rest) != 1:
                return None
            recipe.append(("Constant", node.get_element_type().get_type_name(), tuple(rest)))
        else:
            return None
    return tuple(recipe)


def _weight_ports(port: ov.Input) -> Iterator[ov.Input]:
    yield port
    if (node := port.get_source_output().get_node()).get_type_name() in _DECOMPRESSION:
        for below in node.inputs():
            yield from _weight_ports(below)


def _join(projections: list[ov.Node]) -> None:
    """Reuses the first one's nodes, whose runtime attributes stop OpenVINO from decompressing the weights."""
    widths = [projection.get_input_partial_shape(1)[0].get_length() for projection in projections]
    readers = [projection.output(0).get_target_inputs() for projection in projections]
    all_ports = [list(_weight_ports(projection.input(1))) for projection in projections]
    for ports in reversed(list(zip(*all_ports, strict=True))):
        parts = [port.get_source_output().get_node() for port in ports]
        if parts[0].get_type_name() == "Constant":
            kind, shape = parts[0].get_element_type(), [sum(widths), parts[0].get_output_shape(0)[1]]
            stacked = ov.Tensor(kind, shape)
            np.concatenate([part.get_data() for part in parts], out=stacked.data)
            ports[0].replace_source_output(ov.op.Constant(stacked, shared_memory=False).output(0))
        else:
            parts[0].validate_and_infer_types()
    projections[0].validate_and_infer_types()
    split = ops.variadic_split(projections[0], ops.constant(-1), ops.constant(widths))
    for index, ports in enumerate(readers):
        for port in ports:
            port.replace_source_output(split.output(index))
