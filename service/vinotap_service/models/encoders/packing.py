"""Puts all layers of a BERT-like encoder on the native kernels, with a batch's texts end to end and no padding."""

from collections.abc import Collection

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops

from vinotap_service.models.runtime.graph import Inputs, first_inputs, new_input, nodes_of
from vinotap_service.models.runtime.kernels.fusion import fuse
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.kernels.patterns import Segments
from vinotap_service.models.runtime.kernels.steps import distance_bias
from vinotap_service.models.runtime.kernels.weights import weights_of
from vinotap_service.models.store.folder import ModelFolder

# In these, attention's mask hides only the padding, and all layers come between two layer norms.
_TYPES = ("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
_ROWS, _FIRSTS, _PLACES, _BEGINS = "packed_rows", "first_rows", "padded_places", "text_begins"
_SAMPLE_TOKENS = 61  # a prime, which no other axis is likely to have
_SWAP_HEADS = [0, 2, 1, 3]


def can_pack(folder: ModelFolder) -> bool:
    config = folder.config
    width, heads = config.get("hidden_size") or config.get("dim"), config.get("num_attention_heads")
    is_plain = config.get("position_embedding_type", "absolute") == "absolute" and not config.get("is_decoder")
    return folder.model_type in _TYPES and is_plain and width // (heads or config["n_heads"]) % 32 == 0


def packing_inputs(mask: NDArray[np.int64], first_only: bool) -> Inputs:
    """What a packed graph takes beside its usual, padded inputs."""
    begins = np.append(0, mask.sum(axis=1).cumsum())
    places = np.arange(len(mask))[:, None] if first_only else mask.cumsum().reshape(mask.shape) - 1
    return {_ROWS: np.flatnonzero(mask), _FIRSTS: begins[:-1], _PLACES: places, _BEGINS: begins.astype(np.int32)}


def pack(graph: ov.Model, library: Library, max_length: int, first_only: bool) -> None:
    """The graph's embeddings and its outputs keep their padding. Only the layers between them lose it.

    With `first_only`, the last layer computes only each text's first token, and the output has no others.
    """
    usual = {port.get_any_name(): (1, _SAMPLE_TOKENS) for port in graph.inputs}
    bias = _rewrite_mpnet_attention(graph, max_length) if nodes_of(graph, "Softmax") else None
    for node in nodes_of(graph, "ScaledDotProductAttention"):
        _drop_mask(node)
    # The first product reads the embeddings, and the last norm is followed by its scale and its shift.
    start = next(filter(weights_of, nodes_of(graph, "MatMul"))).input_value(0)
    end = _reader(_reader(nodes_of(graph, "MVN")[-1].output(0)))
    _gather(start.get_target_inputs(), _row_numbers(graph, _ROWS))
    _gather(end.get_target_inputs(), new_input(graph, _PLACES, [-1, -1], np.int64))
    shapes = {**usual, _ROWS: (_SAMPLE_TOKENS,), _PLACES: (1, _SAMPLE_TOKENS)}
    shapes |= {_FIRSTS: (_SAMPLE_TOKENS,)} if first_only else {}
    last = _keep_first_tokens(graph) if first_only else None
    fuse(graph, library, shapes, _SAMPLE_TOKENS, 0, Segments(new_input(graph, _BEGINS, [-1], np.int32), bias, last))
    if nodes_of(graph, "ScaledDotProductAttention"):  # without its mask, it would mix the texts
        raise RuntimeError("its attention is not of the usual form")


def _keep_first_tokens(graph: ov.Model) -> ov.Output:
    """Drops the other tokens after the last attention, whose output it returns."""
    firsts = _row_numbers(graph, _FIRSTS)
    for port in nodes_of(graph, "MVN")[-2].input_value(0).get_node().inputs():  # the projection and the residual
        product = port.get_source_output().get_node().input_value(0).get_node()
        _gather([product.input(0) if product.get_type_name() == "MatMul" else port], firsts)
    return nodes_of(graph, "ScaledDotProductAttention")[-1].output(0)


def _row_numbers(graph: ov.Model, name: str) -> ov.Output:
    return ops.unsqueeze(new_input(graph, name, [-1], np.int64), 0).output(0)


def _gather(readers: Collection[ov.Input], indices: ov.Output) -> None:
    """Has readers of one [texts, tokens, width] read the tokens that `indices` picks, counted through all texts."""
    value = next(iter(readers)).get_source_output()
    width = value.get_partial_shape()[-1].get_length()
    picked = ops.gather(ops.reshape(value, [-1, width], special_zero=False), indices, 0).output(0)
    for reader in readers:
        reader.replace_source_output(picked)


def _reader(value: ov.Output) -> ov.Output:
    [port] = value.get_target_inputs()
    return port.get_node().output(0)


def _drop_mask(attention: ov.Node) -> None:
    queries, keys, values, _, *scale = attention.input_values()
    scale = scale or [ops.constant(queries.get_partial_shape()[-1].get_length() ** -0.5, np.float32)]
    unmasked = ops.scaled_dot_product_attention(queries, keys, values, ops.constant(0, np.float32), *scale)
    attention.output(0).replace(unmasked.output(0))


def _rewrite_mpnet_attention(graph: ov.Model, max_length: int) -> NDArray[np.float32]:
    """It is softmax(q·k / √size + bias + mask)·v. Returns the bias, which all layers share, by distance."""
    for softmax in nodes_of(graph, "Softmax"):
        _, biased, _, scores, *_ = first_inputs(softmax)
        queries, transposed = scores.input_values()
        keys = ops.transpose(transposed.get_node().input_value(0), _SWAP_HEADS)
        mixed, bias = _reader(softmax.output(0)), biased.input_value(1)
        values, no_mask = mixed.get_node().input_value(1), ops.constant(0, np.float32)
        mixed.replace(ops.scaled_dot_product_attention(queries, keys, values, no_mask).output(0))
    alone = ov.Model([bias], graph.get_parameters()).clone()
    inputs = [np.zeros((1, max_length), np.int64)] * len(alone.inputs)
    [table] = ov.Core().compile_model(alone, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    return distance_bias(np.concatenate([table[:, :0:-1, 0], table[:, 0]], axis=1))
