"""Turns a hub id or a folder into a folder of OpenVINO IR."""

import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from vinotap_service.errors import StartupError
from vinotap_service.models.families import family_of
from vinotap_service.models.options import ModelOptions
from vinotap_service.models.runtime import memory
from vinotap_service.models.store import hub
from vinotap_service.models.store.entries import build_once, entry_name, stamp
from vinotap_service.models.store.folder import SMALL_FILES, ModelFolder
from vinotap_service.processes import children

Report = Callable[[str], None]

log = logging.getLogger(__name__)

_LAYOUT_VERSION = 1  # raise it when entries made by older code must not be served
_CHECKPOINT_FORMATS = ("model*.safetensors", "pytorch_model*.bin")


def prepare(options: ModelOptions, report: Report = log.info) -> ModelFolder:
    """Downloads and converts what is not in the cache. With a cache entry, it uses no network."""
    path = Path(options.model).expanduser()
    if path.is_dir():
        source = _checked(ModelFolder(path.resolve(), options.model, options.trust_remote_code))
        if options.revision:
            raise StartupError(f"--revision is for hub models, and {options.model} is a folder; leave it out.")
        if source.is_exported:
            return source
        stamps = [(file.name, *stamp(file)) for file in source.files(*SMALL_FILES, *_CHECKPOINT_FORMATS)]
        entry = _entry(options, source.path.name, str(source.path), stamps)
        build_once(entry, lambda target: _convert(source, target, options.weights, report))
    elif path.exists() or options.model.startswith((".", "/", "~")):
        raise StartupError(f"{options.model} is not a folder; give the folder that holds config.json, or a hub id.")
    else:
        entry = _entry(options, options.model, options.model, options.revision or "main")
        build_once(entry, lambda target: _fetch(options, target, report))
    return ModelFolder(entry, options.model, options.trust_remote_code)


def _entry(options: ModelOptions, label: str, *identity: object) -> Path:
    return options.cache_dir / "models" / entry_name(f"{label}-{options.weights}", _LAYOUT_VERSION, *identity)


def _checked(folder: ModelFolder) -> ModelFolder:
    family_of(folder)
    folder.require_tokenizer()
    return folder


def _fetch(options: ModelOptions, target: Path, report: Report) -> None:
    report(f"Downloading {options.model}")
    # The small files come first, so that a model that cannot be served costs no long download.
    snapshot = hub.download(options.model, options.revision, [*SMALL_FILES, "openvino_*model.xml"])
    source = _checked(ModelFolder(snapshot, options.model, options.trust_remote_code))
    commit = snapshot.name  # the branch may move between two downloads
    if source.is_exported:
        hub.download(options.model, commit, ["openvino_*model.bin"])
        for file in source.files(*SMALL_FILES, "openvino_*model.*"):
            _link(file, target / file.name)
        return
    memory.require_room_to_convert(options.model, hub.parameter_count(options.model, options.revision) or 0)
    for pattern in _CHECKPOINT_FORMATS:
        hub.download(options.model, commit, [pattern])
        if source.files(pattern):
            break
    _convert(source, target, options.weights, report)


def _link(source: Path, target: Path) -> None:
    """A hard link takes no room, and outlives a cleaning of the hub's cache."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _convert(source: ModelFolder, target: Path, weights: str, report: Report) -> None:
    files = next(filter(None, map(source.files, _CHECKPOINT_FORMATS)), None)
    if files is None:
        raise StartupError(f"{source.name} holds no weights; give a model with safetensors files or OpenVINO IR.")
    is_32_bit = (source.config.get("dtype") or source.config.get("torch_dtype") or "float32") == "float32"
    memory.require_room_to_convert(source.name, sum(file.stat().st_size for file in files) // (4 if is_32_bit else 2))
    report(f"Converting {source.name} to OpenVINO with {weights} weights; this happens once")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        arguments = map(str, (source.path, target, scratch, weights, source.name, "trusted" * source.trusted))
        with children.spawn("vinotap_service.models.store.converter", *arguments, apart=True) as converter:
            status = converter.wait()
        if status == -signal.SIGKILL:
            raise StartupError(f"Converting {source.name} was killed, most likely for lack of memory; free some.")
        if status:
            failure = Path(scratch, "failure")
            why = failure.read_text() if failure.exists() else f"exit status {status}"
            raise StartupError(f"Converting {source.name} failed ({why}); check its files and the free disk space.")
    # The exporter rewrites these files, and adds to them. Only its config.json is wanted, for the defaults in it.
    for file in source.files(*SMALL_FILES):
        if file.name != "config.json" and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
