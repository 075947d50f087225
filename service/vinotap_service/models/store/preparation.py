"""Turns a hub id, a folder or a GGUF file into a folder of OpenVINO IR."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store import catalog, checksums, conversion, quantization, room, wholeness
from vinotap_service.models.store.conversion import Report as Report
from vinotap_service.models.store.conversion import Vet
from vinotap_service.models.store.entries import (
    GPTQ,
    ORIGIN,
    READY_IR,
    Origin,
    build_once,
    discard,
    entry_name,
    note,
    recorded_origin,
    stamp,
)
from vinotap_service.models.store.folder import SMALL_FILES, ModelFolder
from vinotap_service.models.store.gguf import names
from vinotap_service.models.tasks import Task, task_of

log = logging.getLogger(__name__)

_LAYOUT_VERSION = 1  # raise it when entries made by older code must not be served


def prepare(
    options: ModelOptions, report: Report = log.info, verify: bool = True, vet: Vet | None = None
) -> ModelFolder:
    """Downloads and converts what is not in the cache. With an undamaged cache entry, it uses no network.

    `verify=False` skips checking the files, where the same load has prepared the model already.
    """
    path, (repository, quant) = Path(options.model).expanduser(), names.split_quant(options.model)
    if path.exists() and options.revision:
        raise StartupError(f"--revision is for hub models, and {options.model} is on this machine; leave it out.")
    if kept := _kept_conversion(options):
        if verify:
            log.warning("%s is not on this machine, so its conversion %s is served", options.model, kept)
        path = kept
    origin = Origin(options.model, options.weights, folder=str(path.resolve()))
    identity: list[object]
    build: Callable[[Path, ModelOptions, Report, Vet | None], None]
    if path.is_dir():
        source = _own_folder(path.resolve(), options)
        if source.is_exported:
            if verify:
                wholeness.require_tokenizer(source)
                wholeness.require_whole_ir(source)
                wholeness.require_undamaged_ir(source)
                room.require_room_to_serve(options, weight_bytes(source.path))
            return source
        stamps = _stamps(source.files(*SMALL_FILES, *wholeness.CHECKPOINT_FORMATS))
        label, identity = source.path.name, [origin.folder, stamps]
        build = partial(conversion.convert_checkpoint, source)
    elif path.is_file() and _is_gguf(path, options.model):
        parts = [part for part in map(path.with_name, names.parts_of(path.name)) if part.is_file()] or [path]
        label, identity = parts[0].stem, [str(parts[0].resolve()), _stamps(parts)]
        build = partial(conversion.convert_gguf, path.absolute())
    elif quant is None and path.suffix.lower() == ".gguf":
        raise StartupError(f"{options.model} does not exist; check the path, or give hub-id:QUANT for a hub model.")
    elif path.exists() or options.model.startswith((".", "/", "~")):
        raise StartupError(
            f"{options.model} is not a folder or a GGUF file; give the folder that holds config.json, or a hub id."
        )
    else:
        name = repository if quant is None else f"{repository}:{quant}"
        origin = Origin(options.model, options.weights, options.revision or "main")
        label, identity, build = name, [name, origin.revision], _download
    asked = options.int4_method
    entry, options = _choose_entry(options, label, identity)

    def build_what_fits(target: Path) -> None:
        build(target, options, report, vet)
        room.require_room_to_serve(options, weight_bytes(target))  # until now there were only estimates

    if entry.is_dir() and not (entry / checksums.RECORD).exists():
        _discard_if_cut_off(entry)
    build_once(entry, build_what_fits, verify=verify)
    note(entry / ORIGIN, origin._replace(weights=GPTQ) if (entry / quantization.RECORD).exists() else origin)
    if verify and options.int4_method != asked and (recorded_origin(entry) or origin).weights != READY_IR:
        log.warning(
            "%s is served with the uncalibrated int4 weights that the cache has. For better ones, run "
            "`vinotap pull` once with the same flags and --int4-method gptq",
            options.model,
        )
    return ModelFolder(entry, options.model, options.trust_remote_code)


def peek_task(options: ModelOptions) -> Task:
    """Reads, or downloads, only the model's small files."""
    path, (repository, quant) = Path(options.model).expanduser(), names.split_quant(options.model)
    path = _kept_conversion(options) or path
    if path.is_file() or (quant is not None and not path.exists()):  # GGUF
        return Task.GENERATE
    if not path.exists():
        path, _ = _choose_entry(options, repository, [repository, options.revision or "main"])
    if not path.exists():
        from vinotap_service.models.store import hub

        path = hub.download(repository, options.revision, ["config*.json", "modules.json"])
    return task_of(ModelFolder(path, options.model))


def _kept_conversion(options: ModelOptions) -> Path | None:
    """For a folder or a GGUF file that was pulled on another machine, and so is known only by its name."""
    if options.revision or Path(options.model).expanduser().exists():
        return None
    stored = catalog.conversions_of(options.cache_dir, options.model)
    if not stored or not all(origin.folder for origin in stored.values()):  # a hub model has that name
        return None
    kinds = [GPTQ, "int4"] if quantization.wants_gptq(options) else [options.weights]
    fitting = ([entry for entry, origin in stored.items() if origin.weights == kind] for kind in kinds)
    if len(entries := next(filter(None, fitting), [])) != 1:
        raise StartupError(
            f"{options.model} is not on this machine, and the cache has {len(entries) or 'no'} conversions of it to "
            f"{options.weights}; give one of these as MODEL: {catalog.describe(stored)}."
        )
    return entries[0]


def _discard_if_cut_off(entry: Path) -> None:
    """An entry of an earlier release is about to gain checksums, which would vouch for any damage that it has."""
    try:
        wholeness.require_whole_ir(ModelFolder(entry, str(entry)), advice="it is built again")
    except StartupError as damage:
        log.warning("%s", damage)
        discard(entry)


def _own_folder(path: Path, options: ModelOptions) -> ModelFolder:
    has_weights = any(any(path.glob(pattern)) for pattern in ("openvino_*model.xml", *wholeness.CHECKPOINT_FORMATS))
    if not has_weights and (files := names.models_among(file.name for file in path.glob("*"))):
        example = Path(options.model) / next(iter(files))
        raise StartupError(f"{options.model} is a folder of GGUF files; give one of them, such as {example}.")
    return ModelFolder(path, options.model, options.trust_remote_code)


def _is_gguf(file: Path, name: str) -> bool:
    """Ollama keeps its files under their hashes, with no suffix."""
    wholeness.require_fetched(file, name)
    with file.open("rb") as stream:
        return file.suffix.lower() == ".gguf" or stream.read(4) == b"GGUF"


def _download(target: Path, options: ModelOptions, report: Report, vet: Vet | None) -> None:
    from vinotap_service.models.store.downloading import download_model  # the hub's library is slow to import

    download_model(options, target, report, vet)


def _choose_entry(options: ModelOptions, label: str, identity: list[object]) -> tuple[Path, ModelOptions]:
    """Also gives the options that the entry is built with. `auto` spares an offline upgrade a new conversion."""
    plain = _entry(options, label, *identity)
    if not quantization.wants_gptq(options):
        return plain, options
    text = quantization.calibration_text(options)
    calibrated = _entry(options, label, *identity, "gptq", text and hashlib.sha256(text.encode()).hexdigest())
    if options.int4_method == "auto" and plain.is_dir() and not calibrated.is_dir():
        return plain, replace(options, int4_method="rtn")
    return calibrated, options


def _entry(options: ModelOptions, label: str, *identity: object) -> Path:
    return options.cache_dir / "models" / entry_name(f"{label}-{options.weights}", _LAYOUT_VERSION, *identity)


def _stamps(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, *stamp(file)) for file in files]


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("openvino_*model.bin"))
