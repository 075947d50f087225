"""Checks a checkpoint or a GGUF file, and has the converter process turn it into IR."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.modules import read_modules
from vinotap_service.models.store import catalog, room, wholeness
from vinotap_service.models.store.converter import FAILURE, REFUSAL, STAGE
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.quantization import wants_gptq
from vinotap_service.models.tasks import Task, task_of
from vinotap_service.processes import children
from vinotap_service.progress import progress

Report = Callable[[str], None]
Vet = Callable[[ModelFolder, int], None]  # may refuse a model by its small files and its number of parameters

log = logging.getLogger(__name__)


def require_converter(options: ModelOptions) -> None:
    """Also names what the cache holds of the model, since it may have been pulled with other flags."""
    if installation.has_extra("convert"):
        return
    stored = catalog.describe(catalog.conversions_of(options.cache_dir, options.model))
    raise StartupError(
        f"{options.model} has to be converted to {options.weights}, which needs torch; install "
        f"{installation.advice('convert')}, or run `vinotap pull` with the same flags on a complete install and "
        f"copy its cache to {options.cache_dir}."
        + (stored and f" To serve a conversion that is there, give its flags, or its folder as MODEL: {stored}.")
    )


def require_servable(source: ModelFolder, options: ModelOptions) -> None:
    """What the small files alone can show."""
    from vinotap_service.models.families import family_of  # slow to import

    match task_of(source):
        case Task.GENERATE:
            family_of(source)
        case Task.EMBED | Task.RERANK:
            read_modules(source, options)
    wholeness.require_tokenizer(source)


def require_exportable(source: ModelFolder, report: Report) -> None:
    """Needs no weights, but takes as long as importing torch does."""
    report(f"Checking that {source.name} can be converted")
    _run_converter(source, (), report)


def convert_checkpoint(
    source: ModelFolder, target: Path, options: ModelOptions, report: Report, vet: Vet | None
) -> None:
    require_servable(source, options)
    require_converter(options)
    _require_convertible(source, wholeness.count_parameters(source), options, vet)
    _convert(source, target, options, report)


def convert_gguf(file: Path, target: Path, options: ModelOptions, report: Report, vet: Vet | None) -> None:
    require_converter(options)
    from vinotap_service.models.store.gguf.checkpoint import write_small_files
    from vinotap_service.models.store.gguf.reader import GgufModel

    model = GgufModel(file, options.model)
    with tempfile.TemporaryDirectory(dir=target.parent) as checkpoint:
        write_small_files(model, Path(checkpoint))
        require_servable(source := ModelFolder(Path(checkpoint), options.model), options)
        _require_convertible(source, model.parameters, options, vet)
        _convert(source, target, options, report, file)


def _require_convertible(source: ModelFolder, parameters: int, options: ModelOptions, vet: Vet | None) -> None:
    if vet:
        vet(source, parameters)
    room.require_room_to_convert(options, parameters, source.has_experts)


def _convert(source: ModelFolder, target: Path, options: ModelOptions, report: Report, gguf: Path | str = "") -> None:
    if options.weights == "int4" and task_of(source) is not Task.GENERATE:  # encoders lose too much in 4 bits
        options = replace(options, weights="int8")
    report(f"Converting {source.name} to OpenVINO with {options.weights} weights; this happens once")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        method, text = ("gptq", options.calibration) if wants_gptq(options) else ("rtn", None)
        job = target, scratch, options.weights, gguf, method, text or "", options.threads or ""
        _run_converter(source, job, report)
    source.save_license(target)


def _run_converter(source: ModelFolder, job: tuple[object, ...], report: Report) -> None:
    """Reports the converter's stages and logs its other output."""
    reading, writing = os.pipe()
    name, refusal, failure, last = source.name, "", "", ""
    with os.fdopen(reading, errors="replace") as output:
        with os.fdopen(writing):  # closed here, so that the pipe ends when the converter does
            words = map(str, (writing, source.path, name, "trusted" * source.trusted, *job))
            converter = children.spawn("vinotap_service.models.store.converter", *words, inherit=[writing], apart=True)
        with converter, progress(f"Conversion of {name} is running", None) as bar:
            for line in filter(None, map(str.strip, output)):
                with bar.external_write_mode():
                    if line.startswith(STAGE):
                        report(f"{name}: {line.removeprefix(STAGE)}")
                    elif line.startswith(REFUSAL):
                        refusal = line.removeprefix(REFUSAL)
                    elif line.startswith(FAILURE):
                        failure = line.removeprefix(FAILURE)
                    else:
                        log.debug("Converter: %s", last := line)
            status = converter.wait()  # before `with` closes its input, which would terminate it
    if status == -signal.SIGKILL:
        raise StartupError(f"Converting {name} was killed, most likely for lack of memory; {room.CONVERT_ELSEWHERE}.")
    if status:
        why = failure or f"exit status {status}{last and ', after: '}{last[:200]}"
        raise StartupError(refusal or f"Converting {name} failed ({why}); check its files and the free disk space.")
