"""Each way in which a graph can store compressed weights is either taken, with the same results, or left alone."""

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from tests.support.models import native_kernels
from vinotap_service.models.runtime.graph import nodes_of
from vinotap_service.models.runtime.kernels.fusion import replace_products
from vinotap_service.models.runtime.kernels.library import NATIVE_PROGRAM
from vinotap_service.models.verification.sample import EXACT

OUTPUTS, INPUTS = 50, 384


def product(kind, group=INPUTS, zero="each", transposed=False, scale_type=np.float16):
    """As NNCF writes it."""
    rng, kind = np.random.default_rng(0), getattr(ov.Type, kind)
    low = -(2 ** (kind.bitwidth - 1)) * kind.is_signed()
    inner, per_group = ([INPUTS // group, group], [INPUTS // group, 1]) if group < INPUTS else ([INPUTS], [1])
    shape, per_group = ([*one, OUTPUTS] if transposed else [OUTPUTS, *one] for one in (inner, per_group))

    def codes(shape):
        values = rng.integers(low, low + 2**kind.bitwidth, shape).reshape(-1).tolist()
        return ops.convert(ov.op.Constant(kind, ov.Shape(shape), values), scale_type)

    weights = ops.subtract(codes(shape), codes(per_group if zero == "each" else [])) if zero else codes(shape)
    weights = ops.multiply(weights, ops.constant(rng.uniform(0.01, 0.1, per_group).astype(scale_type)))
    weights = ops.reshape(weights, [INPUTS, OUTPUTS] if transposed else [OUTPUTS, INPUTS], special_zero=False)
    values = ops.parameter([-1, -1, INPUTS], np.float32)
    return ov.Model(ops.matmul(values, ops.convert(weights, np.float32), False, not transposed), [values])


def run(graph):
    # Whole numbers up to 127, with that peak in every group, lose nothing in 8 bits.
    values = np.random.default_rng(1).integers(-127, 128, (2, 5, INPUTS)).astype(np.float32)
    values[..., ::32] = 127
    return ov.Core().compile_model(graph, "CPU", EXACT)(values)[0]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        {"kind": "u8"},
        {"kind": "u8", "scale_type": np.float32},
        {"kind": "u8", "zero": "one"},
        {"kind": "i8", "zero": None},
        {"kind": "u4"},
        {"kind": "u4", "group": 32},
        {"kind": "u4", "group": 64},
        {"kind": "u4", "group": 128, "zero": "one"},
        {"kind": "i4", "group": 128, "zero": None},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_form_that_the_kernels_take_gives_the_same_products(form, transposed):
    expected = run(graph := product(**form, transposed=transposed))
    replace_products(graph, native_kernels())
    assert (len(nodes_of(graph, NATIVE_PROGRAM)), nodes_of(graph, "MatMul")) == (1, [])
    np.testing.assert_allclose(run(graph), expected, atol=2e-3 * expected.std())  # OpenVINO may round weights to f16


@pytest.mark.parametrize(
    "form",
    [
        {"kind": "u4", "group": 16},
        {"kind": "u4", "group": 48},
        {"kind": "u8", "group": 64},
        {"kind": "u2", "group": 64},
        {"kind": "u4", "group": 64, "scale_type": np.float32},
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_other_form_stays_with_openvino(form):
    replace_products(graph := product(**form), native_kernels())
    assert (nodes_of(graph, NATIVE_PROGRAM), len(nodes_of(graph, "MatMul"))) == ([], 1)
