"""Reads OpenVINO graphs, and edits a stateful language model into one that runs a paged batch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from vinotap_service.errors import StartupError, gist

Inputs = dict[str, NDArray[Any]]

LOGIT_ROWS = "logit_rows"

_WEIGHT_NAMES = {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4", "f16": "fp16", "f32": "fp32"}


def read_graph(core: ov.Core, path: Path) -> ov.Model:
    try:
        return core.read_model(path)
    except RuntimeError as error:
        raise StartupError(f"Cannot read {path}: {gist(error)}; download or export the model again.") from error


@dataclass(frozen=True, slots=True)
class Weights:
    format: str  # the language graph's commonest type; --weights does not apply to ready IR
    count: int


def weigh(graphs: Iterable[ov.Model]) -> Weights:
    """The first graph is the language graph."""
    language, *others = map(_count_constants, graphs)
    [(name, _)] = language.most_common(1)
    return Weights(_WEIGHT_NAMES.get(name, name), sum(counts.total() for counts in (language, *others)))


def _count_constants(graph: ov.Model) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in graph.get_ops():
        if node.get_type_name() == "Constant":
            counts[node.get_element_type().get_type_name()] += math.prod(node.get_output_shape(0))
    return counts


def is_paged(graph: ov.Model) -> bool:
    return any(LOGIT_ROWS in port.get_names() for port in graph.inputs)


def make_paged(graph: ov.Model) -> None:
    """Afterwards the graph takes all sequences' tokens end to end, and gives logits for the rows in LOGIT_ROWS."""
    paged_attention_transformation(graph)
    select_logit_rows(graph, axis=0)


def select_logit_rows(graph: ov.Model, axis: int) -> None:
    """The vocabulary projection is a large part of a step, and a prompt needs it for its last row only."""
    projection = vocabulary_projection(graph)
    rows = new_input(graph, LOGIT_ROWS, [-1], np.int64)
    # An adapter's branch reads the same hidden states.
    readers = projection.input_value(0).get_target_inputs()
    selected = ops.gather(projection.input_value(0), rows, ops.constant(axis)).output(0)
    for port in readers:
        if port.get_node().get_type_name() == "MatMul":
            port.replace_source_output(selected)


def vocabulary_projection(graph: ov.Model) -> ov.Node:
    return next(node for node in first_inputs(graph.output(0).get_node()) if node.get_type_name() == "MatMul")


def new_input(graph: ov.Model, name: str, shape: list[int] | ov.PartialShape, kind: type) -> ov.Output:
    parameter = ops.parameter(shape, kind, name=name)
    parameter.output(0).set_names({name})
    graph.add_parameters([parameter])
    return parameter.output(0)


def first_inputs(node: ov.Node) -> Iterator[ov.Node]:
    """The node that gives this one its first input, then the one that gives it its own, and so on."""
    while node.inputs():
        yield (node := node.input_value(0).get_node())


def nodes_of(graph: ov.Model, kind: str) -> list[ov.Node]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == kind]
