"""Whole models on the native kernels, and the choice between those and OpenVINO's."""

import logging
import math
import shutil
from dataclasses import replace
from functools import partial

import nncf
import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from tests.models.test_decoders import AS_EXPORTED, EXPERTS
from tests.support import models
from tests.support.models import PROSE, TEXT_MODEL, native_kernels
from tests.support.tiny import exported
from tests.support.tiny.decoders import decoder
from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import StartupError
from vinotap_service.models.families import family_of
from vinotap_service.models.loading import load_model
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import nodes_of
from vinotap_service.models.runtime.kernels import build, patterns
from vinotap_service.models.runtime.kernels.steps import Kind
from vinotap_service.models.runtime.kernels.weights import weights_of
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import weight_bytes
from vinotap_service.models.variants.adapters import Adapters
from vinotap_service.models.verification import kernels as choice
from vinotap_service.models.verification.sample import EXACT, difference

pytestmark = pytest.mark.skipif(not build.best_instruction_set(), reason="The native kernels need x86 with AVX2.")

WITH_IMAGES = ["gemma3", "gemma4_both_ways", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]


def compressed(export, target, **how):
    shutil.copytree(export, target)
    for file in export.glob("openvino_*model.xml"):
        ov.save_model(nncf.compress_weights(ov.Core().read_model(file), **how), target / file.name, False)
    return target


class Rounding(Compiler):
    """Rounds the inputs of compressed products to 8 bits in plain operations, to show the error that this causes."""

    def compile_uncached(self, graph):
        for product in filter(weights_of, nodes_of(graph, "MatMul")):
            values, size = product.input_value(0), math.gcd(64, weights_of(product).inputs)
            groups = ops.reshape(values, [-1, size], special_zero=False)
            peaks = ops.maximum(ops.reduce_max(ops.abs(groups), [1], keep_dims=True), np.float32(1e-30))
            scales = ops.divide(peaks, np.float32(127))
            rounded = ops.reshape(ops.round(groups / scales) * scales, ops.shape_of(values), special_zero=False)
            product.input(0).replace_source_output(rounded.output(0))
        return super().compile_uncached(graph)


def open_runner(path, kernels, kind=Compiler, **options):
    family = family_of(folder := ModelFolder(path, path.name))
    compiler = kind(ov.Core(), path, "CPU", ModelOptions(threads=models.THREADS, **options), False, kernels)
    graph = path / family.language_graph
    return PagedRunner(
        family(folder, compiler), compiler, 2048, lambda shape: shape.fit(64, 2**33), Adapters({}), graph
    )


def operations(runner):
    nodes = runner._programs[""].compiled.get_runtime_model().get_ops()
    return [node.get_rt_info()["layerType"].astype(str) for node in nodes]


def logits_of(runner, tokens, cuts):
    """Beside another sequence."""
    own, rows = tables_for(runner, [5, 3, 4, 2, 6]), []
    for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        other = Chunk(tokens[:3], 0, tables_for(runner, [0]), 0)
        rows.append(runner.run([other, Chunk(tokens[start:end], start, own, end - start)]).copy())
    return np.vstack(rows)


@pytest.mark.parametrize("name", [*AS_EXPORTED, *EXPERTS, "gemma3_text", "lfm2", "qwen3", *WITH_IMAGES])
def test_every_family_computes_the_same_on_them(tiny, name, tmp_path):
    path, tokens = compressed(tiny(name).export, tmp_path / "int8"), list(range(10, 150))
    native, exact = open_runner(path, native_kernels()), open_runner(path, None, ov_config=EXACT)
    assert "Reference" in operations(native)
    runners = native, open_runner(path, None, Rounding, ov_config=EXACT), exact
    results = [[logits_of(runner, tokens, [70, 130, 131]) for runner in runners]]
    if tile := native.sample_tile():
        results.append([runner.encode(tile) for runner in runners])
    for own, rounded, expected in results:
        assert difference(own, expected) < 1.3 * difference(rounded, expected) + 1e-4


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_llama_is_two_operations_and_its_logits_do_not_depend_on_the_step(weights):
    path = models.load(TEXT_MODEL, weights=weights, int4_method="rtn", kernels="native").folder.path
    native, exact = open_runner(path, native_kernels()), open_runner(path, None, ov_config=EXACT)
    assert [operations(native).count(kind) for kind in ("Reference", "FullyConnected", "PagedAttention")] == [2, 0, 0]
    tokens = ModelFolder(path, "").tokenizer.encode(PROSE)[:140]
    whole, expected = logits_of(native, tokens, []), logits_of(exact, tokens, [])
    assert np.array_equal(logits_of(native, tokens, [1, 2, 33, 64, 65, 70, 139]), whole)
    assert (whole.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.9


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    return compressed(tiny("qwen3").export, tmp_path_factory.mktemp("small") / "int8")


@pytest.fixture
def cache(tmp_path):
    """Has the compiled kernels, and no verdict."""
    built = native_kernels().path.parent
    shutil.copytree(built, tmp_path / "kernels" / built.name)
    return tmp_path


@pytest.mark.parametrize(("slowed", "chosen"), [("native", "openvino"), ("openvino", "native")])
def test_auto_takes_the_faster_and_measures_once(small, cache, monkeypatch, slowed, chosen):
    clock, run = [0.0], PagedRunner.run

    def timed(runner, chunks):
        clock[0] += 1 + runner.kernels.startswith(slowed)
        return run(runner, chunks)

    with monkeypatch.context() as patch:
        patch.setattr(PagedRunner, "run", timed)
        patch.setattr(choice, "monotonic", lambda: clock[0])
        assert models.load(small, cache_dir=cache, kernels="auto").facts.kernels.startswith(chosen)
    monkeypatch.delattr(choice, "_try")
    assert models.load(small, cache_dir=cache, kernels="auto").facts.kernels.startswith(chosen)
    for kernels in ("native", "openvino"):
        assert models.load(small, cache_dir=cache, kernels=kernels).facts.kernels.startswith(kernels)


def test_kernels_that_compute_something_else_are_not_used(cache, monkeypatch, caplog):
    path, match = models.load(TEXT_MODEL).folder.path, patterns.Patterns.match

    def with_swapped_angles(self, node):
        found = match(self, node)
        is_rotation = found and found.kind is Kind.ROTATE
        return replace(found, sources=(found.sources[0], *found.sources[:0:-1])) if is_rotation else found

    monkeypatch.setattr(patterns.Patterns, "match", with_swapped_angles)
    with pytest.raises(StartupError, match="--kernels native: their results differ"):
        models.load(path, cache_dir=cache, kernels="native")
    assert models.load(path, cache_dir=cache, kernels="auto").facts.kernels == "openvino"
    assert "their results differ" in caplog.text


def test_kernels_that_lose_the_earlier_steps_are_not_used(cache, monkeypatch):
    path, inputs = models.load(TEXT_MODEL).folder.path, PagedRunner._inputs

    def without_a_past(runner, chunks):
        own = inputs(runner, chunks)
        return own | {"past_lens": own["past_lens"] * (runner.kernels == "openvino")}

    monkeypatch.setattr(PagedRunner, "_inputs", without_a_past)
    with pytest.raises(StartupError, match="--kernels native: their results differ"):
        models.load(path, cache_dir=cache, kernels="native")


def test_a_graph_that_breaks_the_fusion_is_served_on_openvino(small, cache, monkeypatch, caplog):
    monkeypatch.setattr(patterns.Patterns, "match", lambda self, node: {}["unfamiliar"])
    assert models.load(small, cache_dir=cache, kernels="auto").facts.kernels == "openvino"
    assert "unfamiliar" in caplog.text


def test_a_trimmed_vocabulary_keeps_its_bias():
    with exported(partial(decoder, model_type="phi", num_key_value_heads=4)) as path:
        options = ModelOptions(str(path), cache_dir=models.CACHE_DIR, kernels="native")
        whole, trimmed = (load_model(options, vocabulary=size).runner for size in (None, 100))
        assert trimmed.vocabulary_size == 100
        assert np.array_equal(logits_of(trimmed, [11, 12], []), logits_of(whole, [11, 12], [])[:, :100])


def test_room_is_kept_for_the_weights_that_openvino_will_repack(tiny, tmp_path, monkeypatch):
    path = compressed(tiny("mixtral").export, tmp_path / "int8")
    monkeypatch.setattr(resources, "available_memory", lambda: 0)
    size, compilers = weight_bytes(path), (open_runner(path, one)._compiler for one in (native_kernels(), None))
    native, openvino = (-one.free_memory(size) for one in compilers)
    assert 0 < native < openvino == size


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PATH": "/nowhere", "CXX": ""}, "there is no C++ compiler; install g++ or clang"),
        ({"CXX": "no-such-compiler"}, "no-such-compiler, which is not installed"),
        ({"CXX": "c++ -no-such-flag"}, "-no-such-flag"),
    ],
)
def test_without_a_compiler_it_serves_and_says_why_once(small, cache, tmp_path, monkeypatch, caplog, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert models.load(small, cache_dir=tmp_path / "empty", kernels="auto").facts.kernels == "openvino"
    [warning] = [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING]
    assert cause in warning
    with pytest.raises(StartupError, match="--kernels native") as refusal:
        models.load(small, cache_dir=tmp_path / "empty", kernels="native")
    assert cause in str(refusal.value)
    assert models.load(small, cache_dir=cache, kernels="native").facts.kernels.startswith("native")  # built already


def test_native_is_refused_where_it_cannot_apply(small, tiny_export):
    for model, options, cause in [
        (tiny_export, {}, "int8 or int4 weights"),
        (small, {"precision": "bf16"}, "--precision f32"),
        (small, {"engine": "optimum"}, "fallback engine"),
        (small, {"device": "GPU"}, "is for the CPU"),
    ]:
        with pytest.raises(StartupError, match=cause):
            models.load(model, kernels="native", **options)


@pytest.mark.parametrize(
    ("best", "limit", "chosen"),
    [
        ("AVX512_CORE_VNNI", "", "avx512_vnni"),
        ("AVX512_CORE_VNNI", "avx2", "avx2"),
        ("AVX512_CORE_VNNI", "AVX2_VNNI", "avx2"),
        ("AVX512_CORE_VNNI", "AVX512_CORE", "avx512"),
        ("AVX2_VNNI", "", "avx_vnni"),
        ("AVX2", "AVX512_CORE", "avx2"),
    ],
)
def test_the_instruction_set_is_the_best_that_the_cpu_has_and_the_limit_allows(monkeypatch, best, limit, chosen):
    monkeypatch.setattr(build, "cpu_features", lambda: set(build.INSTRUCTION_SETS[best].features))
    monkeypatch.setenv("OV_CPU_MAX_ISA", limit)
    assert build.best_instruction_set().name == chosen
