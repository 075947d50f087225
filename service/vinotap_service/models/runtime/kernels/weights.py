"""Finds the compressed weights behind a MatMul."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

_BITS = {"u8": 8, "i8": 8, "u4": 4, "i4": 4}


@dataclass(frozen=True, slots=True)
class Weights:
    """A weight is (code - zero) * scale. Signed codes count as shifted to unsigned ones."""

    bits: int
    inputs: int
    codes: NDArray[np.uint8]  # a row for each output; with 4 bits, two codes in a byte
    scales: NDArray[np.floating]  # [outputs, groups]
    zeros: NDArray[np.uint8]  # likewise
    is_signed: bool = False

    @property
    def outputs(self) -> int:
        return len(self.scales)

    @property
    def group(self) -> int:
        """How many inputs the kernels quantize together, or 0 if they cannot take these weights."""
        groups = self.scales.shape[1]
        if self.bits == 8:
            return 64 if groups == 1 else 0
        is_exact = self.scales.dtype == np.float16 or np.array_equal(self.scales, self.scales.astype(np.float16))
        return next((size for size in (64, 32) if is_exact and self.inputs // groups % size == 0), 0)

    def first(self, outputs: int) -> "Weights":
        rows = slice(outputs)
        return Weights(self.bits, self.inputs, self.codes[rows], self.scales[rows], self.zeros[rows], self.is_signed)


def weights_of(product: ov.Node) -> Weights | None:
    """None unless it multiplies floats by a matrix that the kernels can take. The codes are seldom copied."""
    attributes, shape = product.get_attributes(), product.get_input_partial_shape(1)
    if attributes["transpose_a"] or shape.is_dynamic or len(shape) != 2 or product.get_element_type() != ov.Type.f32:
        return None
    node, scales, zeros = _source(product, 1, "Convert", "Reshape"), None, None
    if node.get_type_name() == "Multiply":
        node, scales = _source(node, 0, "Convert"), _source(node, 1, "Convert")
    if node.get_type_name() == "Subtract":
        node, zeros = _source(node, 0, "Convert"), _source(node, 1, "Convert")
    if scales is None or any(one.get_type_name() != "Constant" for one in (node, scales, zeros or node)):
        return None
    kind, stored, transposed = node.get_element_type(), list(node.get_output_shape(0)), not attributes["transpose_b"]
    if kind.get_type_name() not in _BITS or (zeros and zeros.get_element_type() != kind):
        return None
    # Stored as [outputs, inputs] or [outputs, groups, group], or transposed with the outputs last.
    outputs, inputs = shape.to_shape()[transposed], shape.to_shape()[not transposed]
    bits, shift = _BITS[kind.get_type_name()], 2 ** (kind.bitwidth - 1) * kind.is_signed()
    if len(stored) not in (2, 3) or stored[-transposed] != outputs or inputs * bits % 8:
        return None
    per_group = [*stored[:-2], 1, stored[-1]] if transposed else [*stored[:-1], 1]

    def by_output(values: NDArray[Any]) -> NDArray[Any]:
        spread = np.broadcast_to(values, per_group)
        return spread.reshape(-1, outputs).T if transposed else spread.reshape(outputs, -1)

    try:
        own_scales = by_output(scales.get_data() if scales.get_element_type() != ov.Type.bf16 else _floats(scales))
        own_zeros = by_output(_unsigned(zeros) if zeros else np.array(shift, np.uint8))
    except ValueError:  # they vary along the inputs within a group
        return None
    codes = node.get_data().view(np.uint8)
    if transposed:
        columns = (_unsigned(node) ^ shift).reshape(inputs, outputs).T
        codes = columns if bits == 8 else columns[:, ::2] | columns[:, 1::2] << 4
    weights = Weights(bits, inputs, codes.reshape(outputs, -1), own_scales, own_zeros, bool(shift))
    return weights if weights.group else None


def _source(node: ov.Node, index: int, *skipped: str) -> ov.Node:
    while (node := node.input_value(index).get_node()).get_type_name() in skipped:
        index = 0
    return node


def _floats(constant: ov.Node) -> NDArray[np.float32]:
    values: NDArray[np.float32] = constant.get_data(dtype=np.float32, copy=True)
    return values


def _unsigned(constant: ov.Node) -> NDArray[np.uint8]:
    """A byte for each value."""
    kind, shape = constant.get_element_type(), list(constant.get_output_shape(0))
    values: NDArray[np.uint8] = constant.get_data().reshape(-1).view(np.uint8)
    if kind.bitwidth == 4:
        values = np.stack([values & 15, values >> 4], axis=1).reshape(-1)[: math.prod(shape)]
    return (values ^ 2 ** (kind.bitwidth - 1) if kind.is_signed() else values).reshape(shape)
