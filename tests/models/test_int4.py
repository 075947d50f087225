"""Calibrated int4 weights: what they gain, what is left without calibration, and how they are cached."""

import shutil
from dataclasses import replace

import numpy as np
import openvino as ov
import pytest

from tests.support import models
from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions, ModelSettings
from vinotap_service.engine.runner import Chunk
from vinotap_service.errors import StartupError
from vinotap_service.host.fetching import fetch
from vinotap_service.models.families import family_of
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.stateful import last_logits
from vinotap_service.models.store import catalog, preparation
from vinotap_service.models.store.entries import ORIGIN, READY_IR, Origin, entry_name, note
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import prepare, weight_bytes
from vinotap_service.models.store.quantization import RECORD, grams, pieces
from vinotap_service.models.store.quantization.calibration import calibrate
from vinotap_service.models.variants.adapters import Adapters


def error_of(path, exact):
    """The mean squared error of the logits, on the end of the manual."""
    tokens, both = ModelFolder(exact, "exact").tokenizer.encode(models.PROSE[-1000:]), []
    for folder in (ModelFolder(one, one.name) for one in (path, exact)):
        compiler = Compiler(ov.Core(), folder.path, "CPU", ModelOptions(threads=models.THREADS), cached=False)
        family, chunk = family_of(folder)(folder, compiler), Chunk(tokens, 0, [], len(tokens))
        both += last_logits(family, compiler, folder.path / family.language_graph, [chunk], Adapters({}))
    return np.square(both[0] - both[1]).mean()


@pytest.fixture
def calibrated(tiny, tmp_path_factory, monkeypatch):
    """Calibrates a copy of a tiny model's data-free IR, and gives it with the lines that were reported."""
    monkeypatch.setattr(pieces, "_PIECES", 4)

    def run(name, text=None):
        target, scratch = (
            shutil.copytree(tiny(name, weights).export, tmp_path_factory.mktemp(name) / weights)
            for weights in ("int4", "fp16")
        )
        folder, said = ModelFolder(target, name), []
        calibrate(folder, scratch, text and pieces.given_pieces(folder, text), models.THREADS, said.append)
        return target, "\n".join(said)

    return run


@pytest.mark.parametrize("name", ["qwen3", "lfm2", "gemma3"])
def test_a_models_own_writing_lowers_the_error_in_a_file_no_larger(tiny, calibrated, name):
    (target, said), plain, exact = calibrated(name), tiny(name, "int4").export, tiny(name).export
    assert "calibrating on 1024 tokens" in said
    assert "without calibration" not in said
    assert error_of(target, exact) < 0.9 * error_of(plain, exact)
    assert weight_bytes(target) <= weight_bytes(plain)


def test_several_passes_give_the_same_weights_as_one(calibrated, monkeypatch):
    once, _ = calibrated("qwen3", models.PROSE[:8000])
    plan = grams.plan_passes
    monkeypatch.setattr(grams, "plan_passes", lambda projections, room: plan(projections, 2**19))
    several, said = calibrated("qwen3", models.PROSE[:8000])
    assert "(pass 2 of" in said
    assert "writing" not in said
    assert (once / "openvino_model.bin").read_bytes() == (several / "openvino_model.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "line", "is_calibrated"),
    [("qwen3_moe", "such as experts, are rounded without", True), ("llava", "since only the fallback", False)],
)
def test_what_cannot_be_calibrated_is_named(calibrated, name, line, is_calibrated):
    target, said = calibrated(name)
    assert line in said
    assert (target / RECORD).exists() == is_calibrated


def test_too_little_memory_is_refused_with_the_way_out(calibrated, tiny, monkeypatch):
    tiny("qwen3", "int4"), tiny("qwen3")
    monkeypatch.setattr(resources, "available_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"Calibrating qwen3 needs at least .* set --int4-method rtn"):
        calibrated("qwen3")


@pytest.mark.slow
def test_the_converter_calibrates_on_a_file_and_refuses_a_short_one_first(tiny, tiny_checkpoint, tmp_path):
    options, said = ModelOptions(str(tiny_checkpoint), tmp_path, weights="int4", calibration=tmp_path / "text"), []
    options.calibration.write_text("Too short.")
    with pytest.raises(StartupError, match="--calibration has 3 tokens; give at least 1280"):
        fetch(ModelSettings(options=options), said.append)
    assert not [line for line in said if "tracing" in line]
    options.calibration.write_text(models.PROSE[:-1000])
    path, exact = fetch(ModelSettings(options=options), said.append).folder.path, tiny("qwen3").export
    assert error_of(path, exact) < 0.9 * error_of(tiny("qwen3", "int4").export, exact)
    assert [model.weights for model in catalog.stored_models(tmp_path)] == ["int4-gptq"]


@pytest.fixture
def options(tmp_path, monkeypatch):
    """Of a hub model, whose conversion only notes its method."""

    def download(target, options, report, vet):
        (target / "config.json").write_text("{}")
        if options.int4_method != "rtn":
            (target / RECORD).touch()

    monkeypatch.setattr(preparation, "_download", download)
    return ModelOptions("a/b", tmp_path, weights="int4")


def stored(options):
    return [model.weights for model in catalog.stored_models(options.cache_dir)]


def test_a_released_entry_is_served_until_a_calibrated_one_is_asked_for(options, caplog):
    plain = prepare(replace(options, int4_method="rtn")).path
    assert (plain.name, caplog.text) == (entry_name("a/b-int4", 1, "a/b", "main"), "")
    assert prepare(options).path == plain
    assert "--int4-method gptq" in caplog.text
    caplog.clear()
    better = prepare(replace(options, int4_method="gptq")).path
    assert prepare(options).path == better != plain
    assert prepare(replace(options, int4_method="rtn")).path == plain
    assert (stored(options), caplog.text) == (["int4", "int4-gptq"], "")
    for left in ["int4-gptq"], []:
        catalog.remove(options.cache_dir, "a/b", "int4")
        assert stored(options) == left


def test_ready_ir_gets_no_advice_to_calibrate(options, caplog):
    entry = prepare(replace(options, int4_method="rtn")).path
    (entry / ORIGIN).unlink()
    note(entry / ORIGIN, Origin("a/b", READY_IR, "main"))
    assert (prepare(options).path, caplog.text) == (entry, "")


def test_the_key_follows_the_calibration_text_and_not_its_path(options, tmp_path):
    entries = [prepare(options).path]
    for name, text in ("a", "one"), ("b", "one"), ("a", "two"):
        (tmp_path / name).write_text(text)
        entries.append(prepare(replace(options, calibration=tmp_path / name)).path)
    assert [entries.index(entry) for entry in entries] == [0, 1, 1, 3]
    assert stored(options) == ["int4-gptq"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"weights": "int8"}, "is for GPTQ"), ({"int4_method": "rtn"}, "is for GPTQ"), ({}, "Cannot read --calibration")],
)
def test_calibration_text_that_is_of_no_use_is_refused_at_once(options, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        fetch(ModelSettings(options=replace(options, calibration=tmp_path / "absent", **changes)), print)
    assert stored(options) == []
