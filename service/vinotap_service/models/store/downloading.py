"""Fills a cache entry from the hub. Whatever can be refused is refused before the weights are downloaded."""

import glob
import os
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store import conversion, hub, room, wholeness
from vinotap_service.models.store.conversion import Report, Vet
from vinotap_service.models.store.entries import ORIGIN, READY_IR, Origin, note
from vinotap_service.models.store.folder import LICENSE_FILES, SMALL_FILES, ModelFolder
from vinotap_service.models.store.gguf import names
from vinotap_service.models.store.wholeness import CHECKPOINT_FORMATS

_IR_WEIGHTS = "openvino_*model.bin"
_LONG_DOWNLOAD_BYTES = 2**30  # from here on, it pays to start the converter once more, only to ask about the type
_FEWEST_BITS = 1  # for a weight in any GGUF quantization


def download_model(options: ModelOptions, target: Path, report: Report, vet: Vet | None) -> None:
    report(f"Downloading {options.model}")
    repository, quant = names.split_quant(options.model)
    if quant is not None:
        return _download_gguf(repository, quant, options, target, report, vet)
    listing = hub.Listing()
    with suppress(StartupError):  # the hub's cache may have the model
        listing = hub.describe(repository, options.revision)
    has_weights = any(fnmatch(name, one) for name in listing.sizes for one in (_IR_WEIGHTS, *CHECKPOINT_FORMATS))
    if not has_weights and names.models_among(listing.sizes):
        return _download_gguf(repository, "", options, target, report, vet)  # which lists the choices
    snapshot = hub.download(repository, options.revision, [*SMALL_FILES, "openvino_*model.xml"])
    conversion.require_servable(source := ModelFolder(snapshot, options.model, options.trust_remote_code), options)
    commit = snapshot.name  # the branch may move between two downloads
    with suppress(StartupError):  # offline, the hub's cache may have all but these
        hub.download(repository, options.revision, LICENSE_FILES, commit)
    if source.is_exported:
        room.require_room_to_serve(options, listing.size_of(_IR_WEIGHTS))
        hub.download(repository, options.revision, [_IR_WEIGHTS], commit)
        wholeness.require_whole_ir(source)
        for file in source.files(*SMALL_FILES, "openvino_*model.*"):
            _link(file, source.place_of(file, target))
        source.save_license(target)
        return note(target / ORIGIN, Origin(options.model, READY_IR, options.revision or "main"))
    conversion.require_converter(options)
    shards = set(source.read_json("model.safetensors.index.json").get("weight_map", {}).values())
    if shards & listing.sizes.keys() and (absent := sorted(shards - listing.sizes.keys())):
        raise StartupError(f"{repository} lacks {absent[0]}; choose another --revision or another model.")
    size = next(filter(None, map(listing.size_of, CHECKPOINT_FORMATS)), 0)
    room.require_room_to_convert(options, listing.parameters or size // 4, source.has_experts)
    if size >= _LONG_DOWNLOAD_BYTES:
        conversion.require_exportable(source, report)
    for pattern in CHECKPOINT_FORMATS:
        hub.download(repository, options.revision, [pattern], commit)
        if source.files(pattern):
            break
    else:
        if has_weights or not listing.sizes:  # when the hub does not answer, the library returns what it has
            raise StartupError(f"Cannot download the weights of {repository}; check the network.")
    return conversion.convert_checkpoint(source, target, options, report, vet)


def _download_gguf(
    repository: str, quant: str, options: ModelOptions, target: Path, report: Report, vet: Vet | None
) -> None:
    conversion.require_converter(options)
    from vinotap_service.models.store.gguf.config import require_architecture

    listing = hub.describe(repository, options.revision)
    parts = names.choose(repository, quant, list(listing.sizes))
    # The hub describes one file of its own choice, which may be a vision projector or a larger model.
    if (architecture := listing.gguf.get("architecture", "clip")) != "clip":
        require_architecture(options.model, architecture)
    most = sum(listing.sizes[part] for part in parts) * 8 // _FEWEST_BITS
    room.require_room_to_convert(options, min(listing.gguf.get("total", 0), most))
    snapshot = hub.download(repository, options.revision, list(map(glob.escape, parts)), listing.commit)
    conversion.convert_gguf(snapshot / parts[0], target, options, report, vet)


def _link(source: Path, target: Path) -> None:
    """A hard link takes no room, and outlives a cleaning of the hub's cache."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
