"""GPTQ's arithmetic, and its reading and writing of NNCF's format."""

import nncf
import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from vinotap_service.errors import StartupError
from vinotap_service.models.runtime.graph import nodes_of
from vinotap_service.models.store.quantization import corpus, gptq, grams
from vinotap_service.models.store.quantization.projections import count_int4_weights, projections_by_input
from vinotap_service.models.verification.sample import EXACT


def restored(quantized):
    codes, zero_points, scales = (part.astype(np.float32) for part in quantized)
    size = len(codes) // len(scales)
    return (codes - zero_points.repeat(size, 0)) * scales.repeat(size, 0)


def nearest(weight, size):
    groups = weight.reshape(-1, size, weight.shape[1])
    low = groups.min(1, keepdims=True)
    scale = (groups.max(1, keepdims=True) - low) / 15
    zero = np.rint(-low / scale)
    return ((np.clip(np.rint(groups / scale) + zero, 0, 15) - zero) * scale).reshape(weight.shape)


def problem(seed, inputs, outputs, rows=2000):
    """Weights, and activations that are correlated and of uneven size."""
    normal = np.random.default_rng(seed).standard_normal
    x = (normal((rows, 24)) @ normal((24, inputs)) / 3 + normal((rows, inputs))) * np.exp(normal(inputs) / 2)
    return normal((inputs, outputs)).astype(np.float32), x.astype(np.float32)


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(64, 5, 64), (320, 33, 64), (528, 1030, 16)])
def test_codes_are_those_of_the_papers_algorithm(inputs, outputs, size):
    weight, x = problem(inputs, inputs, outputs)
    feedback = gptq.Feedback.of(gram := x.T @ x)
    quantized = gptq.quantize(weight, feedback, size)
    # One input at a time, in 64 bits, with the inverse that the code avoids.
    order, damped = feedback.order, gram + np.diag(gptq.damping(gram)).astype(np.float64)
    factor = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    rest, expected = weight[order].astype(np.float64), np.empty_like(quantized.codes)
    for at, index in enumerate(order):
        zero, scale = (part[index // size].astype(np.float64) for part in quantized[1:])
        expected[index] = np.clip(np.rint(rest[at] / scale) + zero, 0, 15)
        rest[at:] -= np.outer(factor[at, at:] / factor[at, at], rest[at] - (expected[index] - zero) * scale)
    assert (np.diff(gram.diagonal()[order]) <= 0).all()
    assert (quantized.codes == expected).all(axis=0).mean() > 0.97  # a near tie changes the rest of its output


@pytest.mark.parametrize("massive", [1, 1e4])
def test_unseen_activations_get_less_error_than_from_rounding_to_nearest(massive):
    weight, x = problem(0, 256, 40, rows=4000)
    seen, unseen = x[:2000], x[2000:]
    seen[::256, [3, 77]] *= massive  # as the first token of a text has
    seen = grams.limited(seen)
    ours = restored(gptq.quantize(weight, gptq.Feedback.of(seen.T @ seen), 64))
    error, plain = (np.square(unseen @ (one - weight)).mean() for one in (ours, nearest(weight, 64)))
    assert error < 0.5 * plain


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("used", [0, 1, 40, 128])
def test_unused_inputs_few_tokens_and_extreme_weights(used):
    weight, x = problem(1, 128, 5, rows=3)
    x[:, used:] = 0
    weight *= np.array([0, 1e-9, 1, 1e4, 1], np.float32)
    weight[:, 4] = np.abs(weight[:, 4]) + 5
    quantized = gptq.quantize(weight, gptq.Feedback.of(x.T @ x), 64)
    assert max(quantized.codes.max(), quantized.zero_points.max()) <= 15
    assert (np.abs(restored(quantized) - weight).mean(axis=0) <= 0.06 * np.abs(weight).max(axis=0) + 1e-7).all()


def compressed(weights, outputs_first, size=64):
    """A graph that multiplies its input by each of `weights`, before and after NNCF's compression."""
    x = ops.parameter([-1, len(weights[0])], np.float32)
    stored = (np.ascontiguousarray(one.T if outputs_first else one, np.float16) for one in weights)
    products = [ops.matmul(x, ops.convert(ops.constant(one), np.float32), False, outputs_first) for one in stored]
    original, mode = ov.Model(products, [x]), nncf.CompressWeightsMode.INT4_ASYM
    return original, nncf.compress_weights(original.clone(), mode=mode, group_size=size, all_layers=True)


def constants(graph):
    nodes = nodes_of(graph, "Constant")
    return [(node.get_friendly_name(), node.get_element_type(), list(node.get_output_shape(0))) for node in nodes]


@pytest.mark.parametrize("outputs_first", [True, False])
@pytest.mark.parametrize("size", [64, 32])
def test_what_is_written_keeps_the_format_and_is_what_openvino_computes(outputs_first, size):
    weights = [problem(outputs, 192, outputs)[0].astype(np.float16).astype(np.float32) for outputs in (48, 7)]
    original, graph = compressed(weights, outputs_first, size)
    before, originals = constants(graph), {node.get_friendly_name(): node for node in nodes_of(original, "MatMul")}
    [group], expected = projections_by_input(graph), {}
    assert count_int4_weights(graph) == sum(one.size for one in group) == 192 * 55
    for projection in group:
        weight = projection.read(originals[projection.node.get_friendly_name()], slice(0, projection.width))
        assert any(np.array_equal(weight, one) for one in weights)
        _, x = problem(0, 192, 1)
        projection.write(quantized := gptq.quantize(weight, gptq.Feedback.of(x.T @ x), projection.group_size))
        expected[weight.shape] = restored(quantized)
    assert constants(graph) == before
    for computed in ov.compile_model(graph, "CPU", EXACT)(np.eye(192, dtype=np.float32)).to_tuple():
        np.testing.assert_allclose(computed, expected[computed.shape], rtol=2e-3)


def test_a_wide_input_is_summed_in_blocks_of_whole_groups_and_passes_fit_their_room():
    weight, x = problem(0, 2112, 2, rows=50)
    [[projection]] = projections_by_input(compressed([weight], outputs_first=True)[1])
    gram = grams.Gram(projection)
    gram.add(x[None, :20])
    gram.add(x[None, 20:])
    blocks = list(gram.blocks())
    assert [span for span, _ in blocks] == [slice(0, 1024), slice(1024, 2112)]
    for span, block in blocks:
        np.testing.assert_allclose(block, x[:, span].T @ x[:, span], rtol=1e-3, atol=1e-2)
    each = sum(block.nbytes for _, block in blocks)
    for room, sizes in (0, [1] * 5), (4 * each, [2, 2, 1]), (100 * each, [5]):
        assert [span.stop - span.start for span in grams.plan_passes([projection] * 5, room)] == sizes


def test_pieces_come_from_all_over_a_text():
    assert corpus.cut(list(range(100)), [-1], 3, 5) == [[-1, first, first + 1] for first in range(0, 100, 20)]
    with pytest.raises(StartupError, match="--calibration has 14 tokens; give at least 15"):
        corpus.cut(list(range(14)), [], 3, 5)
