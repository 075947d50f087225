"""The choice of device, with the CPU standing in for a GPU that works, fails or computes wrongly."""

import numpy as np
import pytest

from tests.support import models
from vinotap_service.engine.runner import Chunk
from vinotap_service.errors import StartupError
from vinotap_service.models.runtime.devices import open_on_best_device


def choose(export, cache, spoil):
    def open_on(device):
        runner = models.load(export, cache_dir=cache, kv_cache_mb=1).runner
        runner.device = device
        if device != "CPU":
            spoil(runner)
        return runner

    return open_on_best_device("auto", ["CPU", "GPU"], open_on, [10, 20, 30]).device


def changing_logits(change):
    def spoil(runner):
        run = runner.run
        runner.run = lambda chunks: change(run(chunks))

    return spoil


def failing_to_compile(runner):
    raise RuntimeError("no OpenCL here")


def losing_copies(runner):
    runner.run([Chunk([99] * 8, 0, [[1]], 0)])
    runner.copy_block = lambda group, source, target: None


def test_a_gpu_that_agrees_is_taken(tiny_export, tmp_path, caplog):
    rounded = changing_logits(lambda logits: logits.astype(np.float16).astype(np.float32))
    assert choose(tiny_export, tmp_path, rounded) == "GPU"
    assert "Not using" not in caplog.text


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (failing_to_compile, "no OpenCL here"),
        (changing_logits(lambda logits: np.roll(logits, 1)), "results differ"),
        (changing_logits(lambda logits: logits * np.nan), "results differ"),
        (losing_copies, "results differ"),
    ],
)
def test_any_other_gpu_is_passed_over_with_a_warning(tiny_export, tmp_path, caplog, spoil, words):
    assert choose(tiny_export, tmp_path, spoil) == "CPU"
    assert words in caplog.text


def test_a_device_that_is_absent_is_an_error(tiny_export, tmp_path):
    with pytest.raises(StartupError, match=r"no device GPU\.7.*CPU"):
        models.load(tiny_export, cache_dir=tmp_path, device="GPU.7")
