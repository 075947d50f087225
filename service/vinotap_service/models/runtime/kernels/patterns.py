"""Recognizes the nodes that the kernels can compute, in a graph whose shapes are set for a known number of tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from vinotap_service.models.runtime.attention import CACHES, SLIDING_WINDOW
from vinotap_service.models.runtime.kernels.steps import Attention, Constant, Kind
from vinotap_service.models.runtime.kernels.weights import weights_of

_LANES = 16  # in the widest vector
_SCALE, _OPTIONS = 9, (11, *range(13, 64))  # inputs of PagedAttention; its options include ALiBi, sinks and token types
_GELUS = {"tanh": Kind.GELU, "erf": Kind.GELU_ERF}
_FOLDED = {"Convert", "Add", "Multiply", "Divide", "Sqrt", "Reshape", "Unsqueeze"}


@dataclass(frozen=True, slots=True)
class Match:
    kind: Kind | None  # None: the same values in another shape
    sources: tuple[ov.Output | Constant, ...]
    size: int = 0
    epsilon: float = 0
    attention: Attention | None = None


@dataclass(frozen=True, slots=True)
class Segments:
    """The rows are several texts, end to end, and each attends only to itself."""

    begins: ov.Output  # each text's first row, and then the number of rows, as i32
    bias: NDArray[np.float32] | None = None  # see `distance_bias`
    first_only: ov.Output | None = None  # an attention of which only each text's first row is read


class Patterns:
    """`context` is the longest sequence, or 0 to leave attention to OpenVINO."""

    def __init__(self, tokens: int, context: int, segments: Segments | None = None) -> None:
        self._tokens, self._context, self.segments = tokens, context, segments
        self._by_type: dict[str, list[Callable[[ov.Node], Match | None]]] = {
            "MatMul": [self._linear],
            "PagedAttentionExtension": [self._attention],
            "Add": [self._rotation, self._elementwise],
            "Multiply": [self._rms_norm, self._elementwise],
            **{name: [self._activation] for name in ("Swish", "Gelu")},
            **{name: [self._view] for name in ("Reshape", "Squeeze", "Unsqueeze")},
            "Transpose": [self._view, self._full_attention],
            "MVN": [self._layer_norm],
        }

    def match(self, node: ov.Node) -> Match | None:
        patterns = self._by_type.get(node.get_type_name())
        if not patterns or not self.row_shape(node.output(0)) or _feeds_experts(node):
            return None
        return next(filter(None, (pattern(node) for pattern in patterns)), None)

    def row_shape(self, value: ov.Output) -> list[int]:
        """The shape of one token's part of a value. Empty unless the value is floats, with a row for each token."""
        if value.get_partial_shape().is_dynamic or value.get_element_type() != ov.Type.f32:
            return []
        shape = _without_leading_ones(list(value.get_shape()))
        return shape[1:] if shape[:1] == [self._tokens] else []

    def _view(self, node: ov.Node) -> Match | None:
        if node.get_type_name() == "Transpose":
            order, shape = _constant(node.input_value(1)), list(node.get_output_shape(0))
            moved = [] if order is None else [axis for axis, size in zip(order, shape, strict=False) if size > 1]
            if not moved or moved != sorted(moved):
                return None
        return Match(None, (node.input_value(0),)) if self.row_shape(node.input_value(0)) else None

    def _linear(self, node: ov.Node) -> Match | None:
        weights = weights_of(node)
        # Otherwise a token has several rows.
        if weights and math.prod(self.row_shape(node.input_value(0)) or [0]) == weights.inputs:
            return Match(Kind.LINEAR, (node.input_value(0), weights))
        return None

    def _activation(self, node: ov.Node) -> Match | None:
        is_swish = node.get_type_name() == "Swish" and len(node.inputs()) == 1
        kind = Kind.SWISH if is_swish else _GELUS.get(node.get_attributes().get("approximation_mode", "").lower())
        if kind and math.prod(self.row_shape(node.output(0))) % _LANES == 0:
            return Match(kind, (node.input_value(0),))
        return None

    def _elementwise(self, node: ov.Node) -> Match | None:
        kind, shape = Kind[node.get_type_name().upper()], self.row_shape(node.output(0))
        for whole, other in (node.input_values(), node.input_values()[::-1]):
            fits = self.row_shape(whole) == shape and math.prod(shape) % _LANES == 0
            if fits and (repeated := self._repeated(other, shape)) is not None:
                return Match(kind, (whole, repeated))
        return None

    def _repeated(self, value: ov.Output, shape: list[int]) -> ov.Output | NDArray[np.float32] | None:
        """The value, if broadcasting it to rows of this shape only repeats it."""
        constant = _constant(value)
        if constant is not None and constant.size == 1:
            return np.full(_LANES, constant.item(), np.float32)
        own = self.row_shape(value) if constant is None else list(constant.shape)
        if constant is None and len(own) != len(shape):
            return None
        own = _without_leading_ones(own)
        if own != shape[-len(own) :] or math.prod(own) % _LANES:
            return None
        return value if constant is None else constant.reshape(-1)

    def _rms_norm(self, node: ov.Node) -> Match | None:
        """x * (mean(x^2) + epsilon)^-0.5"""
        values, factor = node.input_values()
        if (quotient := _inputs(factor, "Divide")) and _is(quotient[0], 1):
            radicand = _inputs(quotient[1], "Sqrt")
        else:
            radicand = power if (power := _inputs(factor, "Power")) and _is(power[1], -0.5) else []
        total = radicand and _inputs(radicand[0], "Add")
        mean = total and _inputs(total[0], "ReduceMean")
        square = mean and _inputs(mean[0], "Power")
        if not (square and square[0] == values and _is(square[1], 2) and _is_last_axis(mean[1], values)):
            return None
        size, epsilon = self.row_shape(node.output(0))[-1], _constant(total[1])
        is_kept = list(factor.get_shape()) == [*list(values.get_shape())[:-1], 1]
        if epsilon is None or epsilon.size != 1 or size % _LANES or not is_kept:
            return None
        return Match(Kind.RMS_NORM, (values,), size, epsilon.item())

    def _layer_norm(self, node: ov.Node) -> Match | None:
        (values, axis), size, about = node.input_values(), self.row_shape(node.output(0))[-1], node.get_attributes()
        is_usual = about["normalize_variance"] and about["eps_mode"] == "INSIDE_SQRT" and _is_last_axis(axis, values)
        return Match(Kind.LAYER_NORM, (values,), size, about["eps"]) if is_usual and size % _LANES == 0 else None

    def _rotation(self, node: ov.Node) -> Match | None:
        """x * cos + concat(-x[half:], x[:half]) * sin"""
        straight, turned = (_inputs(one, "Multiply") for one in node.input_values())
        halves = straight and turned and _inputs(turned[0], "Concat")
        negated = len(halves) == 2 and _inputs(halves[0], "Multiply")
        if not (negated and _is(negated[1], -1)):
            return None
        values, shape = straight[0], self.row_shape(node.output(0))
        half, angles = shape[-1] // 2, (straight[1], turned[1])
        if self.row_shape(values) != shape or shape[-1] % (2 * _LANES):
            return None
        if any(self.row_shape(one) != [1] * (len(shape) - 1) + shape[-1:] for one in angles):
            return None
        for part, start in ((negated[0], half), (halves[1], 0)):
            cut = _inputs(part, "Slice")
            is_cut = len(cut) == 5 and cut[0] == values and _is(cut[1], start) and _is(cut[3], 1)
            if not (is_cut and _is_last_axis(cut[4], values) and self.row_shape(part) == [*shape[:-1], half]):
                return None
        return Match(Kind.ROTATE, (values, *angles))

    def _attention(self, node: ov.Node) -> Match | None:
        """Only the plain kind, with a cache of its own."""
        inputs, about = node.input_values(), node.get_rt_info()
        heads, size, value_size = (about[name].astype(int) for name in ("num_k_heads", "k_head_size", "v_head_size"))
        scale, window = _constant(inputs[_SCALE]), _constant(inputs[SLIDING_WINDOW])
        options = (_constant(inputs[index]) for index in _OPTIONS if index < len(inputs))
        is_plain = (
            self._context
            and window is not None
            and not 0 < window.item() < self._context
            and all(one is not None and (one.size == 0 or (one.ndim == 0 and one == 0)) for one in options)
            and all(len(inputs[index].get_target_inputs()) == 1 for index in CACHES)
            and node.get_attributes().get("write_kv_cache", True)
            and not any(one.get_target_inputs() for one in node.outputs()[1:])
        )
        if not is_plain or scale is None or size != value_size or size % 32:
            return None
        if [self.row_shape(one) for one in inputs[:3]] != [self.row_shape(node.output(0)), *[[heads * size]] * 2]:
            return None
        attention = Attention(heads, size, scale.item() if scale.size else size**-0.5)
        return Match(Kind.ATTENTION, tuple(inputs[:3]), attention=attention)

    def _full_attention(self, node: ov.Node) -> Match | None:
        """Without a mask, from the transpositions that put the heads first to the one that puts them back."""
        shape, inner = self.row_shape(node.output(0)), node.input_value(0)
        inputs = _inputs(inner, "ScaledDotProductAttention")
        if len(inputs) != 5 or not _is(inputs[3], 0) or inner.get_node().get_attributes()["causal"]:
            return None
        swaps, scale = [node.input_values(), *(_inputs(one, "Transpose") for one in inputs[:3])], _constant(inputs[4])
        if scale is None or not all(one and np.array_equal(_constant(one[1]), [0, 2, 1, 3]) for one in swaps):  # type: ignore[arg-type]
            return None
        sources = tuple(one[0] for one in swaps[1:])
        if len(shape) != 2 or shape[1] % 32 or any(self.row_shape(one) != shape for one in sources):
            return None
        attention = Attention(shape[0], shape[1], scale.item(), is_paged=False)
        if self.segments:
            bias = () if self.segments.bias is None else (self.segments.bias,)
            is_cut = self.segments.first_only is not None and self.segments.first_only == inner
            return Match(Kind.SEGMENT_ATTENTION, (*sources, *bias), int(is_cut), attention=attention)
        return Match(Kind.ATTENTION, sources, attention=attention)


def _without_leading_ones(shape: list[int]) -> list[int]:
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def _inputs(value: ov.Output, kind: str) -> list[ov.Output]:
    """Those of the node that makes the value, if it is of this type."""
    node = value.get_node()
    return node.input_values() if node.get_type_name() == kind else []


def _is(value: ov.Output, number: float) -> bool:
    return (constant := _constant(value)) is not None and constant.size == 1 and constant.item() == number


def _is_last_axis(axis: ov.Output, of: ov.Output) -> bool:
    return _is(axis, -1) or _is(axis, len(of.get_partial_shape()) - 1)


def _constant(value: ov.Output) -> NDArray[np.float32] | None:
    node = value.get_node()
    if node.get_type_name() == "Constant":
        stored: NDArray[np.float32] = node.get_data(dtype=np.float32, copy=True)
        return stored
    if not _is_foldable(node, depth=4):
        return None
    result = ov.Tensor(value.get_element_type(), value.get_shape())
    is_known = value.get_element_type() != ov.Type.bf16 and ov.Model([value], []).evaluate([result], [])
    return np.array(result.data, np.float32) if is_known else None


def _is_foldable(node: ov.Node, depth: int) -> bool:
    if (kind := node.get_type_name()) == "Constant":
        return True
    return depth > 0 and kind in _FOLDED and all(_is_foldable(one.get_node(), depth - 1) for one in node.input_values())


def _feeds_experts(node: ov.Node) -> bool:
    """Whether it is the Reshape before the experts' Tile, or its source.

    After a native node that Reshape does nothing and is removed. OpenVINO then fails to find gpt-oss's experts, and
    computes them all for every token.
    """
    readers = (target.get_node() for target in node.output(0).get_target_inputs())
    return any(
        one.get_type_name() == "Tile" or (one.get_type_name() == "Reshape" and _feeds_experts(one)) for one in readers
    )
