"""Replaces a fresh entry's data-free int4 weights with GPTQ's. Only the converter runs it."""

import gc
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino as ov

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import gist
from vinotap_service.models.families import family_of
from vinotap_service.models.families.vision import VisionFamily
from vinotap_service.models.runtime import memory
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import nodes_of, read_graph
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.quantization import RECORD, gptq, grams, pieces
from vinotap_service.models.store.quantization.projections import Projection, count_int4_weights, projections_by_input

Stage = Callable[[str], None]

_PROGRESS_SECONDS = 15


class _UncalibratedError(Exception):
    """The model keeps its data-free weights, for the reason given."""


def calibrate(
    folder: ModelFolder, scratch: Path, given: list[list[int]] | None, threads: int | None, stage: Stage
) -> None:
    """`scratch` has the IR as it was before compression. With no pieces `given`, the model writes its own."""
    try:
        _calibrate(folder, scratch, given, ModelOptions("", threads=threads), stage)
    except _UncalibratedError as reason:
        stage(f"its int4 weights are rounded without calibration, since {reason}")
    except (ArithmeticError, LookupError, ValueError) as error:  # an unfamiliar graph must not cost the export
        stage(f"its int4 weights are rounded without calibration, which failed: {gist(error)}")


def _calibrate(
    folder: ModelFolder, scratch: Path, given: list[list[int]] | None, options: ModelOptions, stage: Stage
) -> None:
    if family_of(folder) is VisionFamily:
        raise _UncalibratedError("only the fallback can run it")
    compiler = Compiler(ov.Core(), folder.path, "CPU", options, cached=False)
    family = family_of(folder)(folder, compiler)
    path = folder.path / family.language_graph
    graph, size = read_graph(compiler.core, path), path.with_suffix(".bin").stat().st_size
    if not (readers := projections_by_input(graph)):
        raise _UncalibratedError("none of them is a plain matrix")
    total = sum(one.size for group in readers for one in group)
    if (left_out := count_int4_weights(graph) - total) > 0:
        stage(
            f"{left_out / (left_out + total):.0%} of its int4 weights, such as experts, are rounded without calibration"
        )
    _give_back()
    # The weights are held twice: repacked to run, and as GPTQ has rounded them.
    memory.require(2 * size, f"Calibrating {folder.name}", "set --int4-method rtn")
    try:
        text = given or pieces.written_pieces(
            folder, family, compiler, path, _progress("writing calibration text", pieces.written_tokens(folder), stage)
        )
    except RuntimeError as error:
        raise _UncalibratedError(f"the paged engine cannot run it ({gist(error)}); --calibration may help") from error
    _give_back()
    original = read_graph(compiler.core, scratch / path.name)
    originals = {node.get_friendly_name(): node for node in nodes_of(original, "MatMul")}
    passes = grams.plan_passes([group[0] for group in readers], compiler.free_memory(2 * size) * 2 // 3)
    for number, span in enumerate(passes, 1):
        which, tokens = f" (pass {number} of {len(passes)})" * (len(passes) > 1), sum(map(len, text))
        probed = read_graph(compiler.core, path)
        firsts = [group[0] for group in projections_by_input(probed)[span]]
        try:
            advance = _progress(f"calibrating on {tokens} tokens{which}", tokens, stage)
            sums = grams.gather(family, compiler, probed, firsts, text, advance)
        except RuntimeError as error:
            raise _UncalibratedError(f"its graph does not take a decoder's usual inputs ({gist(error)})") from error
        advance = _progress(f"rounding with GPTQ{which}", sum(one.size for own in readers[span] for one in own), stage)
        for group in readers[span]:
            _round(group, originals, sums.pop(0))
            advance(sum(one.size for one in group))
    # The graph still maps its old file, so that cannot be written over.
    ov.save_model(graph, staged := scratch / "calibrated.xml", compress_to_fp16=False)
    for suffix in (".xml", ".bin"):
        staged.with_suffix(suffix).replace(path.with_suffix(suffix))
    (folder.path / RECORD).touch()


def _round(group: list[Projection], originals: dict[str, ov.Node], gram: grams.Gram) -> None:
    parts: list[list[gptq.Quantized]] = [[] for _ in group]
    for inputs, block in gram.blocks():
        if not np.isfinite(block).all():
            raise _UncalibratedError("its activations overflow")
        feedback = gptq.Feedback.of(block)
        for projection, own in zip(group, parts, strict=True):
            weight = projection.read(originals[projection.node.get_friendly_name()], inputs)
            own.append(gptq.quantize(weight, feedback, projection.group_size))
    for projection, own in zip(group, parts, strict=True):
        projection.write(gptq.Quantized(*map(np.concatenate, zip(*own, strict=True))))


def _progress(label: str, total: int, stage: Stage) -> Callable[[int], None]:
    """Reports the stage now, and from time to time how much of it is done."""
    done, reported = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported
        done += amount
        if time.monotonic() - reported >= _PROGRESS_SECONDS:
            stage(f"{label}: {done / total:.0%}")
            reported = time.monotonic()

    stage(label)
    return advance


def _give_back() -> None:
    """Frees what the last stage held, so that the next can size itself by the free memory."""
    gc.collect()
    memory.give_back()
