import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress

import openvino
import psutil
import pytest

from tests.support import models
from tests.support.hub import COMMIT, mock_hub
from tests.support.servers import VINOTAP, environment, free_port, is_gone, run_vinotap, wait_for
from vinotap_service import progress, resources
from vinotap_service.config.schema import ModelOptions, ModelSettings
from vinotap_service.errors import StartupError
from vinotap_service.host.fetching import fetch
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.store import catalog, conversion
from vinotap_service.models.store.entries import build_once
from vinotap_service.models.store.preparation import prepare


@pytest.fixture
def hub(tiny_export, tmp_path):
    with mock_hub(tiny_export, tmp_path) as server:
        yield server


def load_as_the_host_does(folder, cache_dir):
    fetch(ModelSettings(options=ModelOptions(str(folder), cache_dir)), print)
    return models.load(folder, cache_dir=cache_dir)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_ready_ir_from_the_hub_needs_the_hub_only_once(hub, tmp_path):
    first = run_vinotap("prepare", "test/model", **hub.variables)
    assert first.returncode == 0, first.stderr
    hub.seen.clear()
    shutil.rmtree(tmp_path / "hub")
    assert run_vinotap("prepare", "test/model", **hub.variables).stdout == first.stdout
    assert hub.seen == []


def test_a_mirror_that_lists_a_model_by_its_branch_alone_gives_the_weights(hub, tmp_path):
    hub.is_mirror = True
    weights = prepare(ModelOptions("test/model", tmp_path / "cache")).path / "openvino_model.bin"
    assert weights.read_bytes() == (hub.folder / weights.name).read_bytes()


def test_all_files_are_of_one_commit_though_the_branch_moves(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "require_servable", lambda *_: setattr(hub, "head", "b" * 40))
    weights = prepare(ModelOptions("test/model", tmp_path / "cache")).path / "openvino_model.bin"
    [first] = tmp_path.glob(f"hub/hub/*/snapshots/{COMMIT}/{weights.name}")
    assert weights.samefile(first)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["test/absent"], "check the name"),
        (["not a name"], "check the name"),
        (["test/gated"], "accept its terms"),
        (["test/model", "--revision", "absent"], "check --revision"),
        (["./absent"], "is not a folder"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line_of_advice(hub, arguments, advice):
    result = run_vinotap("prepare", *arguments, **hub.variables)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert advice in line


def test_no_network_gets_one_line_of_advice(hub):
    result = run_vinotap("prepare", "test/model", **hub.variables | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    [line] = result.stderr.splitlines()
    assert "check the network" in line


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    hub.folder = shutil.copytree(hub.folder, tmp_path / "bert")
    (hub.folder / "config.json").write_text('{"model_type": "bert"}')
    [line] = run_vinotap("prepare", "test/model", **hub.variables).stderr.splitlines()
    assert "unsupported type bert" in line
    assert not [path for path in hub.seen if path.endswith(".bin")]


@pytest.mark.slow
def test_a_killed_conversion_and_concurrent_ones_leave_one_whole_model(tiny_checkpoint, tmp_path):
    def start():
        flags = "--weights", "int4", "--int4-method", "rtn", "--cache-dir", tmp_path
        command = [VINOTAP, "prepare", tiny_checkpoint, *flags]
        return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    before = snapshot(tiny_checkpoint)
    with start() as killed:
        [converter] = wait_for(psutil.Process(killed.pid).children)
        killed.send_signal(signal.SIGKILL)
    wait_for(lambda: is_gone(converter))
    with start() as first, start() as second:
        output = first.communicate()[0] + second.communicate()[0]
    assert first.returncode == second.returncode == 0, output
    assert output.count("Converting") == output.count("tracing the model") == 1
    assert len([path for path in (tmp_path / "models").iterdir() if path.is_dir()]) == 1
    assert snapshot(tiny_checkpoint) == before
    assert "compressing openvino_model to int4" in output


PREPARE = """
import pathlib, sys
from vinotap_service import isolation, logs
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.store.preparation import prepare

isolation.forbid_torch()
model, cache, style, level = sys.argv[1:]
logs.set_up_logs(level, style, "service")
prepare(ModelOptions(model, pathlib.Path(cache)))
"""


def prepare_on_a_terminal(model, cache, style, level="info", then="", **variables):
    """All that the process and its children write to either stream."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    command, output = [sys.executable, "-c", PREPARE + then, model, cache, style, level], b""
    with subprocess.Popen(command, env=environment(**variables), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux ends a terminal's output
            while data := os.read(ours, 65536):
                output += data
    os.close(ours)
    assert process.returncode == 0, output.decode()
    return output.decode()


def test_a_download_draws_a_bar_on_a_terminal(hub, tmp_path):
    output = prepare_on_a_terminal("test/model", tmp_path, "auto", **hub.variables)
    assert "\rDownloading test/model:" in output
    assert "%|" in output
    assert "bytes_done" not in output
    assert [model[:3] for model in catalog.stored_models(tmp_path)] == [("test/model", "ready", "main")]


def test_a_download_writes_only_records_to_a_json_log(hub, tmp_path):
    hub.extra = {"X_HF_Warning": "Please log in."}
    variables = hub.variables | {"HF_HUB_DISABLE_PROGRESS_BARS": None}
    output = prepare_on_a_terminal("test/model", tmp_path, "json", **variables)
    records = [json.loads(line) for line in output.splitlines()]
    assert records[-1]["bytes_done"] == records[-1]["bytes_total"] == (hub.folder / "openvino_model.bin").stat().st_size
    assert any("Please log in." in record["message"] for record in records)
    light = 'assert not {"huggingface_hub", "httpx", "transformers", "openvino"} & sys.modules.keys()'
    for model in ("test/model", hub.folder):
        assert prepare_on_a_terminal(model, tmp_path, "json", then=light, **variables) == ""


def test_progress_without_a_terminal_is_logged_at_intervals(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "_RECORD_SECONDS", 0.1)
    with caplog.at_level("INFO"), progress.progress("Copying", 2000) as bar:
        for _ in range(1000):
            bar.update(1)
        time.sleep(0.35)
    assert 2 <= len(caplog.records) < 50
    assert caplog.records[-1].facts.items() >= {"bytes_done": 1000, "bytes_total": 2000}.items()
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_conversion_writes_only_records_to_a_json_log(tiny_checkpoint, tmp_path):
    records = map(json.loads, prepare_on_a_terminal(tiny_checkpoint, tmp_path, "json", "debug").splitlines())
    levels = {record["message"].removeprefix(f"{tiny_checkpoint}: "): record["level"] for record in records}
    assert levels["tracing the model"] == levels["compressing openvino_model to int8"] == "info"
    assert {level for message, level in levels.items() if message.startswith("Converter: ")} == {"debug"}
    assert set(levels.values()) == {"debug", "info"}
    assert [model[:2] for model in catalog.stored_models(tmp_path)] == [(str(tiny_checkpoint), "int8")]


@pytest.mark.slow
def test_a_failed_conversion_gets_one_line_with_its_cause(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_text("not weights at all")
    result = run_vinotap("prepare", folder, "--cache-dir", tmp_path, VINOTAP_LOG_LEVEL="error")
    [line] = (result.stdout + result.stderr).splitlines()
    assert "failed (Weights only load failed" in line
    assert not list(tmp_path.glob("models/*"))


def test_a_failed_build_leaves_no_entry(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(StartupError, match=r"No space left.*--cache-dir"):
        build_once(tmp_path / "entry", fail)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_a_models_folder_is_never_written(tiny_export, tmp_path):
    before = snapshot(tiny_export)
    assert models.load(tiny_export, cache_dir=tmp_path).weights.format == "fp16"
    assert snapshot(tiny_export) == before


def compile_from_cache(folder, cache_dir):
    compiler = Compiler(openvino.Core(), folder, "CPU", ModelOptions("", cache_dir))
    return compiler.compile("openvino_model.xml").get_property("LOADED_FROM_CACHE")


def test_compiled_graphs_are_cached(tiny_export, tmp_path):
    assert not compile_from_cache(tiny_export, tmp_path)
    cached = snapshot(tmp_path)
    assert compile_from_cache(tiny_export, tmp_path)
    assert snapshot(tmp_path) == cached


def test_a_graph_is_compiled_even_if_it_cannot_be_cached(tiny_export, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not compile_from_cache(tiny_export, tmp_path / "file")
    assert "not cached" in caplog.text


def test_the_context_is_the_least_of_the_models_the_flags_and_the_caches(tiny_export, tmp_path):
    assert models.load(tiny_export, cache_dir=tmp_path, max_context=9999).context_length == 4096
    assert models.load(tiny_export, cache_dir=tmp_path, max_context=100).context_length == 100
    # A token takes 2 layers x 2 heads x 32 values x 2 bytes, for the key and again for the value.
    assert models.load(tiny_export, cache_dir=tmp_path, kv_cache_mb=1).context_length == 2**20 // 512


@pytest.mark.parametrize(
    ("file", "content", "advice"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{oops", "Cannot read config.json"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{oops", "Cannot load the tokenizer"),
        ("openvino_model.bin", "", "download or export the model again"),
        ("openvino_model.bin", None, "download or export the model again"),
        ("openvino_model.xml", None, "holds no weights"),
    ],
)
def test_a_damaged_folder_gets_one_line_of_advice(tiny_export, tmp_path, file, content, advice):
    folder = shutil.copytree(tiny_export, tmp_path / "model")
    (folder / file).unlink() if content is None else (folder / file).write_text(content)
    with pytest.raises(StartupError, match=advice) as caught:
        load_as_the_host_does(folder, tmp_path)
    assert "\n" not in str(caught.value)


def test_what_is_too_big_for_memory_is_refused(tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="lower --kv-cache-mb"):
        models.load(tiny_export, cache_dir=tmp_path, kv_cache_mb=10**9)
    monkeypatch.setattr(resources, "available_memory", lambda: 2**20)
    with pytest.raises(StartupError, match=r"Serving .* needs at least .* choose a smaller model"):
        models.load(tiny_export, cache_dir=tmp_path)
    monkeypatch.setattr(resources, "available_memory", lambda: 2**29)
    with pytest.raises(StartupError, match=r"Converting .* needs at least .* larger machine"):
        models.load(tiny_checkpoint, cache_dir=tmp_path)


def test_a_bad_openvino_property_is_named(tiny_export, tmp_path):
    with pytest.raises(StartupError, match=r"NO_SUCH_KEY.*--ov-config"):
        models.load(tiny_export, cache_dir=tmp_path, ov_config={"NO_SUCH_KEY": "1"})
