"""Chooses the device. A GPU's driver can compile a model and still compute nonsense, so `auto` tries it first."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.runtime.runner import PagedRunner

log = logging.getLogger(__name__)

Opened = TypeVar("Opened")

_TRIAL_TOKENS = 6
_NEAR_TIE = 0.5  # in logits: a lower precision may pick the other of two tokens this close
_IMAGE_ERROR = 0.25  # relative


@dataclass(frozen=True, slots=True)
class _Trial:
    tokens: list[int]
    logits: Floats  # a row for each token
    image: Floats | None


def open_on_best_device(
    wanted: str,
    present: list[str],
    open_on: Callable[[str], PagedRunner],
    prompt: list[int],
    open_reference: Callable[[str], PagedRunner] | None = None,
) -> PagedRunner:
    """`open_reference` may open the CPU more cheaply, where it is only compared with."""

    def new_check() -> Callable[[PagedRunner], bool]:
        # The CPU's runner is dropped at once, so two copies are never in memory.
        reference = _try((open_reference or open_on)("CPU"), prompt)
        return lambda runner: _agree(_try(runner, prompt, reference.tokens), reference)

    return choose_device(wanted, present, open_on, new_check)


def device_for_kernels(options: ModelOptions) -> str:
    if options.kernels == "native" and options.device not in ("auto", "CPU"):
        raise StartupError(f"--kernels native is for the CPU; leave it out, or --device {options.device}.")
    return "CPU" if options.kernels == "native" else options.device


def choose_device(
    wanted: str, present: list[str], open_on: Callable[[str], Opened], new_check: Callable[[], Callable[[Opened], bool]]
) -> Opened:
    """`new_check` gives a test of whether a GPU's results are the CPU's."""
    if wanted != "auto":
        if wanted not in present and f"{wanted}.0" not in present:
            raise StartupError(f"There is no device {wanted}; set --device to auto or one of {', '.join(present)}.")
        return open_on(wanted)
    # OpenVINO numbers an integrated GPU 0, so a discrete one is tried first.
    if gpus := sorted((device for device in present if device.startswith("GPU")), reverse=True):
        agrees = new_check()
        for gpu in gpus:
            if opened := _open_if_it_agrees(gpu, open_on, agrees):
                return opened
    return open_on("CPU")


def _open_if_it_agrees(
    device: str, open_on: Callable[[str], Opened], agrees: Callable[[Opened], bool]
) -> Opened | None:
    try:
        if agrees(opened := open_on(device)):
            return opened
        why = "its results differ from the CPU's"
    except Exception as error:  # a driver may fail in any way
        why = gist(error)
    log.warning("Not using %s: %s. To insist, set --device %s.", device, why, device)
    return None


def _try(runner: PagedRunner, prompt: list[int], forced: list[int] | None = None) -> _Trial:
    """Decodes a few tokens, greedily unless they are `forced`, moving to a copy of the block as a fork does."""
    prompt = prompt[: runner.block_size - _TRIAL_TOKENS]
    rows = [runner.run([Chunk(prompt, 0, tables_for(runner, [0]), 1)])[0].copy()]
    block = min(1, runner.block_count - 1)
    for group in range(len(runner.cache_groups)):
        runner.copy_block(group, 0, block)
    tokens: list[int] = []
    for step in range(_TRIAL_TOKENS):
        tokens.append(forced[step] if forced else int(rows[-1].argmax()))
        rows.append(runner.run([Chunk(tokens[-1:], len(prompt) + step, tables_for(runner, [block]), 1)])[0].copy())
    return _Trial(tokens, np.stack(rows), encode_sample(runner))


def encode_sample(runner: PagedRunner) -> Floats | None:
    """None for a text model."""
    tile = runner.sample_tile()
    return runner.encode(tile) if tile else None


def _agree(trial: _Trial, reference: _Trial) -> bool:
    picks = np.take_along_axis(reference.logits, trial.logits.argmax(axis=1, keepdims=True), axis=1)[:, 0]
    if not np.isfinite(trial.logits).all() or (reference.logits.max(axis=1) - picks > _NEAR_TIE).any():
        return False
    if trial.image is None or reference.image is None:
        return True
    return bool(np.linalg.norm(trial.image - reference.image) <= _IMAGE_ERROR * np.linalg.norm(reference.image))
