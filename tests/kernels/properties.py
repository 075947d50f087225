"""Compares each kernel with plain numpy, on seeded random shapes and values.

As a script, `python -m tests.kernels.properties LIBRARY`, it runs them all, which is how AddressSanitizer sees them.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
from scipy.special import erf, softmax

from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.kernels.steps import BLOCK_SIZE, Attention, Kind, Rows, Step, Steps, distance_bias
from vinotap_service.models.runtime.kernels.weights import Weights

SEEDS = 60


def run(library, steps, inputs, paging=()):
    program, count = library.assemble(steps), len(inputs[0])
    outputs = [np.full((count, one.width), 12345, np.float32) for one in steps.outputs]
    tensors = [*(np.array(one, np.float32, order="C") for one in inputs), *paging, *outputs]
    addresses = (ctypes.c_void_p * len(tensors))(*(one.ctypes.data for one in tensors))
    library.functions.vinotap_run(program.ctypes, addresses, ctypes.c_int64(count))
    return outputs


def one_step(library, kind, *operands, paging=(), block_halves=0, **fields):
    """Operands of one dimension are constants."""
    own = [one.astype(np.float32) if one.ndim == 1 else Rows(one.shape[1]) for one in operands]
    step = Step(kind, Rows(own[0].width), tuple(own), **fields)
    steps = Steps([one for one in own if isinstance(one, Rows)], [step.result], [step], block_halves)
    return run(library, steps, [one for one in operands if one.ndim == 2], paging)[0]


def multiply(library, weights, values):
    steps = Steps([Rows(weights.inputs)], [Rows(weights.outputs)])
    steps.add_linears(steps.inputs[0], [(steps.outputs[0], weights)])
    return run(library, steps, [values])[0]


def random_weights(rng, bits, outputs=None, inputs=None):
    """Also returns them as floats. Some have only the extreme codes, whose products could saturate."""
    outputs, top, is_signed = outputs or int(rng.choice([1, 7, 16, 31, 32, 33, 100])), 2**bits - 1, rng.random() < 0.3
    if bits == 8:
        inputs = group = inputs or int(rng.choice([1, 3, 31, 64, 65, 130, 576, 1001]))
    else:
        group = 32 if inputs else int(rng.choice([32, 64, 96, 128]))
        inputs = inputs or group * int(rng.integers(1, 6))
    choices = [range(top + 1), range(top + 1), [0, top], [top], [0]][rng.integers(5)]
    codes = rng.choice(choices, (outputs, inputs)).astype(np.uint8)
    zeros = rng.integers(top + 1, size=(outputs, inputs // group), dtype=np.uint8)
    scales = (rng.normal(size=zeros.shape) * 10.0 ** rng.integers(-6, 3, zeros.shape)).astype(np.float16)
    floats = (codes - zeros.repeat(group, 1).astype(float)) * scales.repeat(group, 1)
    stored = codes ^ np.uint8(is_signed * (top + 1) // 2)
    stored = stored if bits == 8 else stored[:, ::2] | stored[:, 1::2] << 4
    return Weights(bits, inputs, stored, scales, zeros, is_signed), floats


def random_rows(rng, count, width):
    """Ordinary rows, and ones that are zero, flat, tiny, huge or have an outlier."""
    values = rng.normal(size=(count, width)).astype(np.float32)
    for row, kind in zip(values, rng.integers(10, size=count), strict=True):
        row *= [0, 1e-20, 1e15, *[1] * 7][kind]
        if kind in (3, 4):
            row[:] = [1, -1][kind - 3]
        elif kind == 5:
            row[rng.integers(width)] = 30_000
    return values


def rounded(values, group):
    """To 8 bits, in groups."""
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % group)]).reshape(len(values), -1, group)
    peaks = np.maximum(np.abs(padded).max(axis=2, keepdims=True), np.float32(1e-30))
    return (np.rint(padded * (127 / peaks)) * (peaks.astype(float) / 127)).reshape(len(values), -1)[
        :, : values.shape[1]
    ]


def linear(library, rng, bits):
    weights, floats = random_weights(rng, bits)
    values = random_rows(rng, rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 43]), weights.inputs)
    products, exact = multiply(library, weights, values), rounded(values, weights.group)
    # The kernel subtracts the zero points last, so its rounding errors are relative to the largest code.
    reach = np.abs(exact) @ np.abs(weights.scales.astype(float)).repeat(weights.inputs // weights.scales.shape[1], 1).T
    assert (np.abs(products - exact @ floats.T) <= 1e-6 * 2**bits * reach + 1e-35).all()
    row = rng.integers(len(values))
    assert np.array_equal(multiply(library, weights, values[row : row + 1])[0], products[row])
    values[row, rng.integers(weights.inputs)] = rng.choice([np.nan, np.inf, -np.inf])
    spoilt = multiply(library, weights, values)
    assert not np.isfinite(spoilt[row]).any()
    assert np.array_equal(np.delete(spoilt, row, 0), np.delete(products, row, 0))


def linear_int8(library, rng):
    linear(library, rng, 8)


def linear_int4(library, rng):
    linear(library, rng, 4)


def elementwise(library, rng):
    count, period, repeats = rng.integers(1, 20), 16 * rng.integers(1, 5), rng.integers(1, 4)
    values, others = random_rows(rng, count, period * repeats), random_rows(rng, count, period)
    for other in (others, others[0]):
        assert np.array_equal(one_step(library, Kind.ADD, values, other), values + np.tile(other, repeats))
        assert np.array_equal(one_step(library, Kind.MULTIPLY, values, other), values * np.tile(other, repeats))


def activations(library, rng):
    values = random_rows(rng, rng.integers(1, 20), 16 * rng.integers(1, 9)) * np.float32(rng.choice([1, 5, 40]))
    values[0, 0], x = np.nan, values.astype(float)
    x[0, 0] = np.nan
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    for kind, half_angle in ((Kind.SWISH, x / 2), (Kind.GELU, inner)):
        np.testing.assert_allclose(one_step(library, kind, values), x * (1 + np.tanh(half_angle)) / 2, 2e-5, 1e-12)
    np.testing.assert_allclose(one_step(library, Kind.GELU_ERF, values), x * (1 + erf(x / 2**0.5)) / 2, 1e-6, 2e-6)


def norms(library, rng):
    count, size, runs, epsilon = rng.integers(1, 20), 16 * rng.integers(1, 40), rng.integers(1, 4), 1e-6
    x = (values := random_rows(rng, count, size * runs)).astype(float).reshape(count, runs, size)
    for kind, centred in ((Kind.RMS_NORM, x), (Kind.LAYER_NORM, x - x.mean(axis=2, keepdims=True))):
        expected = (centred / np.sqrt((centred**2).mean(axis=2, keepdims=True) + epsilon)).reshape(count, -1)
        np.testing.assert_allclose(one_step(library, kind, values, size=size, epsilon=epsilon), expected, 1e-5, 1e-6)


def rotation(library, rng):
    count, size, heads = rng.integers(1, 20), 32 * rng.integers(1, 5), rng.integers(1, 6)
    x, (cosines, sines) = rng.normal(size=(count, heads, size)), rng.uniform(-1, 1, (2, count, size))
    turned = np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], axis=2)
    expected = (x * cosines[:, None] + turned * sines[:, None]).reshape(count, -1)
    np.testing.assert_allclose(one_step(library, Kind.ROTATE, x.reshape(count, -1), cosines, sines), expected, 0, 1e-5)


def attention(library, rng):
    """Several sequences go through random steps, in scattered blocks of a cache that starts as NaN."""
    key_heads, sharing, size = rng.integers(1, 4), rng.choice([1, 2, 3, 7]), rng.choice([32, 64, 96, 128])
    layer = Attention(key_heads, size, rng.choice([0.1, 1, 30]) / size**0.5, cache_offset=32 * rng.integers(3))
    lengths, stride = (
        rng.choice([1, 2, 31, 32, 33, 64, 100], rng.integers(1, 4)),
        layer.cache_offset + layer.block_halves,
    )
    tables = rng.permutation(4 * len(lengths)).reshape(-1, 4)
    cache = np.full((tables.size, stride), np.nan, np.float16)
    inputs = [[rng.normal(size=(n, key_heads * size * width)) for width in (sharing, 1, 1)] for n in lengths]

    def compute(longest_chunk):
        done, results = np.zeros_like(lengths), [[] for _ in lengths]
        while (done < lengths).any():
            counts = np.minimum(rng.integers(0, longest_chunk + 1, len(lengths)), lengths - done)
            parts = [[one[at : at + n] for one in own] for own, at, n in zip(inputs, done, counts, strict=True)]
            used = [table[: -(-end // BLOCK_SIZE)] for table, end in zip(tables, done + counts, strict=True)]
            indices = done, np.cumsum([0, *counts]), np.concatenate(used), np.cumsum([0, *map(len, used)])
            paging, rows = [cache, *(one.astype(np.int32) for one in indices)], map(np.vstack, zip(*parts, strict=True))
            mixed = one_step(library, Kind.ATTENTION, *rows, paging=paging, block_halves=stride, attention=layer)
            for own, part in zip(results, np.split(mixed, indices[1][1:-1]), strict=True):
                own.append(part)
            done += counts
        return list(map(np.vstack, results))

    for own, result, again in zip(inputs, compute(100), compute(9), strict=True):
        np.testing.assert_allclose(result, attended(layer, *own), 0, 2e-4)
        assert np.array_equal(result, again)
    assert np.isnan(cache[:, : layer.cache_offset]).all()


def full_attention(library, rng):
    """It rounds to 8 bits, which must not suffer from a large part that all keys or all values share."""
    heads, size, count = rng.integers(1, 4), rng.choice([32, 64, 96, 128]), rng.choice([1, 2, 9, 16, 63, 65, 200])
    layer, (queries, *stored) = (
        Attention(heads, size, size**-0.5, is_paged=False),
        rng.normal(size=(3, count, heads * size)),
    )
    shared = rng.choice([0, 100]) * rng.normal(size=heads * size)
    result = one_step(library, Kind.ATTENTION, queries, *(one + shared for one in stored), attention=layer)
    expected = attended(layer, queries, *stored)
    assert np.linalg.norm(result - shared - expected) < 0.025 * np.linalg.norm(expected)


def segment_attention(library, rng):
    """Each text gets what it gets alone, with or without a bias by distance."""
    heads, size = rng.integers(1, 4), rng.choice([32, 64, 96])
    lengths = rng.choice([1, 2, 5, 6, 7, 12, 16, 17, 32, 33, 70], rng.integers(1, 5))
    layer, longest = Attention(heads, size, rng.choice([0.1, 1, 30]) / size**0.5, is_paged=False), lengths.max()
    table = rng.choice([0, 3]) * rng.normal(size=(heads, 2 * longest - 1))

    def compute(*texts):
        begins = np.cumsum([0, *(text.shape[1] for text in texts)], dtype=np.int32)
        operands = *np.concatenate(texts, axis=1), *[distance_bias(table)] * bool(table.any())
        return np.split(
            one_step(library, Kind.SEGMENT_ATTENTION, *operands, paging=[begins], attention=layer), begins[1:-1]
        )

    texts = [rng.normal(size=(3, length, heads * size)) for length in lengths]
    for text, result in zip(texts, compute(*texts), strict=True):
        (queries, keys, values), places = text.reshape(3, -1, heads, size), np.arange(text.shape[1])
        scores = (
            np.einsum("qhd,khd->hqk", queries, keys) * layer.scale + table[:, places - places[:, None] + longest - 1]
        )
        expected = np.einsum("hqk,khd->qhd", softmax(scores, axis=2), values)
        np.testing.assert_allclose(result, expected.reshape(result.shape), 0, 2e-4)
        assert np.array_equal(result, compute(text)[0])


def attended(layer, queries, *stored):
    queries, shape = queries.reshape(len(queries), -1, layer.head_size), (-1, layer.key_heads, layer.head_size)
    halves = (one.astype(np.float32).astype(np.float16).astype(float).reshape(shape) for one in stored)
    keys, values = (one.repeat(queries.shape[1] // layer.key_heads, 1) for one in halves)
    scores = np.einsum("qhd,khd->hqk", queries, keys) * layer.scale
    scores = np.where(np.tri(len(keys), dtype=bool) | (not layer.is_paged), scores, -np.inf)
    return np.einsum("hqk,khd->qhd", softmax(scores, axis=2), values).reshape(len(keys), -1)


def program(library, rng):
    """Steps that share scratch memory and threads give what they give one at a time."""
    count, source = rng.integers(1, 30), Rows(64)
    steps, known = Steps([source]), {source: rng.normal(size=(count, 64)).astype(np.float32)}
    for _ in range(25):
        first = list(known)[-3:][rng.integers(min(3, len(known)))]
        second = rng.choice([one for one in known if one.width == first.width])
        if (kind := [Kind.LINEAR, Kind.ADD, Kind.SWISH, Kind.RMS_NORM][rng.integers(4)]) is Kind.LINEAR:
            matrices = [random_weights(rng, bits, int(rng.choice([32, 64, 96])), first.width)[0] for bits in (4, 8)]
            steps.add_linears(first, products := [(Rows(one.outputs), one) for one in matrices])
            known |= {result: multiply(library, weights, known[first]) for result, weights in products}
        else:
            operands, fields = (first, second) if kind is Kind.ADD else (first,), {"size": 32, "epsilon": 1}
            steps.steps.append(Step(kind, result := Rows(first.width), operands, **fields))
            known[result] = one_step(library, kind, *map(known.get, operands), **fields)
    steps.outputs = list(known)[-1:0:-4]
    for value, result in zip(steps.outputs, run(library, steps, [known[source]]), strict=True):
        assert np.array_equal(result, known[value], equal_nan=True)


PROPERTIES = (
    linear_int8,
    linear_int4,
    elementwise,
    activations,
    norms,
    rotation,
    attention,
    full_attention,
    segment_attention,
    program,
)


def check(library, holds):
    for seed in range(SEEDS):
        try:
            holds(library, np.random.default_rng(seed))
        except AssertionError as error:
            error.add_note(f"with the seed {seed}")
            raise


if __name__ == "__main__":
    for one in PROPERTIES:
        check(Library(Path(sys.argv[1]), "sanitized"), one)
    print(f"{len(PROPERTIES)} properties hold")
