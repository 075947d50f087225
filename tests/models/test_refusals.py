"""A model that cannot be served gets one line that says what to do, early, and leaves nothing in the cache."""

import json
import os
import shutil
import struct

import pytest
import torch
import transformers

from tests.support import gguf_files
from tests.support.hub import mock_hub
from tests.support.servers import run_vinotap
from tests.support.tiny import checkpoint_of
from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions, ModelSettings
from vinotap_service.errors import StartupError
from vinotap_service.host.fetching import fetch
from vinotap_service.models.store import conversion
from vinotap_service.processes import children

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
SHARD = "model-00002-of-00002.safetensors"
TERABYTE = 2**40


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def cut_at(size):
    return lambda file: os.truncate(file, size)


def holding(text):
    return lambda file: file.write_text(text)


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Asserts that a model is refused before any converter starts."""

    def check(model, advice, **options):
        with pytest.raises(StartupError, match=advice) as caught:
            fetch(ModelSettings(options=ModelOptions(str(model), tmp_path / "cache", **options)), print)
        assert "\n" not in str(caught.value)
        assert not list(tmp_path.glob("cache/*/*"))

    monkeypatch.setattr(children, "spawn", lambda *arguments, **options: pytest.fail("A converter was started."))
    return check


@pytest.fixture(scope="module")
def forms(tiny_checkpoint, tiny_export, tmp_path_factory):
    """A folder for each form that one model comes in."""
    root, model = tmp_path_factory.mktemp("forms"), transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    for name in ("sharded", "pickled"):
        shutil.copytree(tiny_checkpoint, root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(root / "sharded", max_shard_size="7MB")
    torch.save(model.state_dict(), root / "pickled/pytorch_model.bin")
    (root / "gguf").mkdir()
    contents = gguf_files.contents_of(model, transformers.AutoTokenizer.from_pretrained(tiny_checkpoint))
    gguf_files.write(root / "gguf/m-Q8_0.gguf", *contents)
    return {"checkpoint": tiny_checkpoint, "ir": tiny_export, "contents": contents} | {
        folder.name: folder for folder in root.iterdir()
    }


@pytest.mark.parametrize(
    ("form", "name", "damage", "advice"),
    [
        ("checkpoint", "model.safetensors", halve, "is cut off, at .* bytes; download it again"),
        ("checkpoint", "model.safetensors", cut_at(100), "is cut off"),
        ("checkpoint", "model.safetensors", cut_at(0), "is cut off"),
        ("checkpoint", "model.safetensors", holding("<!DOCTYPE html>"), "is not a safetensors file"),
        ("checkpoint", "model.safetensors", holding(POINTER), "git lfs pull"),
        ("checkpoint", "tokenizer.json", holding(POINTER), "git lfs pull"),
        ("sharded", SHARD, os.unlink, "is missing; download it again"),
        ("sharded", SHARD, halve, "is cut off"),
        ("sharded", "model.safetensors.index.json", os.unlink, "is missing"),
        ("pickled", "pytorch_model.bin", halve, "is cut off"),
        ("ir", "openvino_model.bin", halve, "is cut off, .* export the model again"),
        ("ir", "openvino_model.bin", holding(POINTER), "git lfs pull"),
        ("ir", "openvino_model.xml", halve, "is cut off"),
        ("gguf", "m-Q8_0.gguf", lambda file: os.truncate(file, file.stat().st_size - 40), "is cut off; download it"),
        ("gguf", "m-Q8_0.gguf", cut_at(5000), "is cut off"),
        ("gguf", "m-Q8_0.gguf", cut_at(0), "is cut off"),
        ("gguf", "m-Q8_0.gguf", holding(POINTER), "git lfs pull"),
        ("gguf", "m-Q8_0.gguf", holding("<!DOCTYPE html>"), "is not a GGUF file"),
        ("gguf", "m-Q8_0.gguf", os.unlink, "does not exist"),
    ],
)
def test_a_file_that_is_not_whole_is_named(forms, tmp_path, refused, form, name, damage, advice):
    folder = shutil.copytree(forms[form], tmp_path / "model")
    damage(folder / name)
    refused(folder / name if form == "gguf" else folder, f"{name} .*{advice}")


@pytest.mark.parametrize(("form", "name"), [("checkpoint", "model.safetensors"), ("ir", "openvino_model.bin")])
def test_a_file_that_is_cut_off_on_the_hub_is_named(forms, tmp_path, refused, form, name):
    halve((folder := shutil.copytree(forms[form], tmp_path / "model")) / name)
    with mock_hub(folder, tmp_path):
        refused("test/model", f"{name} of test/model is cut off")


def test_a_hub_that_fails_before_the_weights_is_not_blamed_on_the_model(forms, tmp_path, refused, monkeypatch):
    with mock_hub(forms["checkpoint"], tmp_path) as hub:
        monkeypatch.setattr(conversion, "require_servable", lambda *_: setattr(hub, "down", True))
        for _ in ("the hub fails midway", "it is down from the start"):
            refused("test/model", "Cannot download the weights of test/model; check the network")


def test_a_shard_that_the_hub_lacks_spares_the_download_of_the_others(forms, tmp_path, refused):
    with mock_hub(shutil.copytree(forms["sharded"], tmp_path / "model"), tmp_path) as hub:
        (hub.folder / SHARD).unlink()
        refused("test/model", f"lacks {SHARD}; choose another")
    assert not [path for path in hub.seen if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"general.architecture": "rwkv7"}, "architecture rwkv7, .* give the original checkpoint"),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"tokenizer.ggml.pre": "novel"}, "the pre-tokenizer novel"),
        ({"tokenizer.ggml.pre": None}, "lacks tokenizer.ggml.pre"),
        ({"tokenizer.ggml.merges": ["no such-tokens"]}, "a faulty tokenizer"),
        ({"qwen3.rope.scaling.type": "longrope", "qwen3.rope.scaling.factor": 2.0}, "of the type longrope"),
    ],
)
def test_a_gguf_file_that_cannot_be_read_rightly_is_refused(forms, tmp_path, refused, change, advice):
    metadata, tensors = forms["contents"]
    refused(gguf_files.write(tmp_path / "sha256-0123", metadata | change, tensors), advice)


def test_an_unknown_quantization_is_refused(forms, tmp_path, refused):
    data, name = bytearray((forms["gguf"] / "m-Q8_0.gguf").read_bytes()), b"token_embd.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, 139)  # after its two dimensions
    (tmp_path / "m.gguf").write_bytes(data)
    refused(tmp_path / "m.gguf", "unknown type 139; choose another quantization")


def test_gguf_files_with_no_choice_among_them_say_what_to_give(forms, tmp_path, refused):
    refused(forms["gguf"], "give one of them, such as .*/m-Q8_0.gguf")
    with mock_hub(forms["gguf"], tmp_path) as hub:
        refused("test/model", "holds GGUF files; give test/model:QUANT with Q8_0")
        refused("test/model:Q4_0", "has no Q4_0 file; give test/model:QUANT with Q8_0")
        refused("test/absent:Q4_0", "check the name")
        hub.info = {"gguf": {"architecture": "rwkv7"}}
        refused("test/model:Q8_0", "architecture rwkv7")
        hub.folder = forms["ir"]
        refused("test/model:Q8_0", "has no GGUF model")
    assert not [path for path in hub.seen if "/resolve/" in path]


@pytest.mark.parametrize(
    ("form", "name", "info"),
    [
        ("checkpoint", "model.safetensors", {"safetensors": {"parameters": {}, "total": TERABYTE}}),
        ("pickled", "pytorch_model.bin", {}),
        ("ir", "openvino_model.bin", {}),
        ("gguf", "m-Q8_0.gguf", {"gguf": {"architecture": "qwen3", "total": TERABYTE}}),
    ],
)
def test_a_model_too_large_for_the_memory_is_not_downloaded(forms, tmp_path, refused, form, name, info):
    with mock_hub(forms[form], tmp_path) as hub:
        hub.sizes, hub.info = {name: 4 * TERABYTE}, info
        refused("test/model:Q8_0" if form == "gguf" else "test/model", "needs at least .* choose a smaller model")
    assert not [path for path in hub.seen if path.endswith(name)]


@pytest.mark.parametrize("form", ["checkpoint", "sharded", "pickled", "gguf"])
def test_a_model_too_large_for_the_memory_is_not_converted(forms, refused, monkeypatch, form):
    model = forms[form] / "m-Q8_0.gguf" if form == "gguf" else forms[form]
    monkeypatch.setattr(resources, "available_memory", lambda: 2**29)
    refused(model, "Converting .* needs at least .* larger machine")
    monkeypatch.setattr(resources, "available_memory", lambda: 2**31)  # enough to convert it
    refused(model, "Serving .* lower --kv-cache-mb", kv_cache_mb=2**20)


def test_ir_that_comes_out_too_large_is_not_kept(tiny_checkpoint, refused, monkeypatch):
    def convert(source, job, report):
        (weights := job[0] / "openvino_model.bin").touch()
        os.truncate(weights, TERABYTE)  # a sparse file

    monkeypatch.setattr(conversion, "_run_converter", convert)
    refused(tiny_checkpoint, "Serving .* needs at least .* smaller --weights")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["a folder", "test/model"])
def test_a_type_that_cannot_be_exported_is_refused_before_a_long_download(tiny_checkpoint, tmp_path, model):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "novel"}
    (folder / "config.json").write_text(json.dumps(config))
    with mock_hub(folder, tmp_path) as hub:
        hub.sizes = {"model.safetensors": 2**30}
        result = run_vinotap("pull", model if "/" in model else folder, **hub.variables)
    [line] = result.stderr.splitlines()
    assert "type novel, which the installed optimum-intel cannot export; give a ready OpenVINO export" in line
    assert not [path for path in hub.seen if path.endswith(".safetensors")]
    assert (result.returncode, list(tmp_path.glob("cache/*/*"))) == (1, [])


REFUSING = """
import sys
from vinotap_service.errors import StartupError
from vinotap_service.models.store import converter

def export(*arguments):
    raise StartupError("The export is wrong; use another.")

converter.export = export
sys.exit(converter.main(*sys.argv[1:]))
"""


def test_the_exporters_own_refusal_reaches_the_operator_as_it_is(tiny_checkpoint, tmp_path, monkeypatch):
    (tmp_path / "refusing.py").write_text(REFUSING)
    spawn, path = children.spawn, f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    monkeypatch.setenv("PYTHONPATH", path.rstrip(os.pathsep))
    monkeypatch.setattr(children, "spawn", lambda module, *words, **options: spawn("refusing", *words, **options))
    with pytest.raises(StartupError, match=r"^The export is wrong; use another\.$"):
        fetch(ModelSettings(options=ModelOptions(str(tiny_checkpoint), tmp_path / "cache")), print)
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_mixture_of_experts_needs_more_memory_to_convert(tmp_path, refused, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 100 * 2**30)
    with mock_hub(checkpoint_of("qwen3_moe"), tmp_path) as hub:
        hub.info = {"safetensors": {"parameters": {}, "total": 30 * 2**30}}
        refused("test/model", "Converting .* needs at least 181.0 GiB")


def test_an_adapter_given_as_the_model_is_told_its_flag(tmp_path, refused):
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(tmp_path, "is an adapter; give its base as MODEL, with --adapter")
