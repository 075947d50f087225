"""Reads OpenVINO graphs, and edits a stateful language model into one that runs a paged batch."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from vinotap_service.errors import StartupError, gist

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
    # The vocabulary projection is a large part of a step, and a prompt needs it for its last row only.
    projection = graph.output(0).get_node()
    while projection.get_type_name() != "MatMul":
        projection = projection.input_value(0).get_node()
    rows = ops.parameter([-1], np.int64, name=LOGIT_ROWS)
    rows.output(0).set_names({LOGIT_ROWS})
    projection.input(0).replace_source_output(ops.gather(projection.input_value(0), rows, ops.constant(0)).output(0))
    graph.add_parameters([rows])
