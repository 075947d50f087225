"""Lists and removes the models in the cache, each with the entries that were derived from it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vinotap_service.errors import StartupError
from vinotap_service.models.store.entries import OWNER, READY_IR, Origin, discard, recorded_origin
from vinotap_service.models.store.gguf.names import split_quant

# The folders of the cache, each with the pattern of its entries' names. Models come first, as they own the others.
_KINDS = {
    "models": r"(?P<name>.*?)-?(?P<weights>[a-z]+\d+)",
    "ranks": r"(?P<name>.*?)-?\d+",
    "checks": "(?P<name>.*)",
    "tokenizers": "(?P<name>.*)",
    "digests": "(?P<name>.*)",
    "compiled": ".*",
}


class StoredModel(NamedTuple):
    name: str
    weights: str  # empty if unknown, as is the revision
    revision: str
    size_bytes: int
    modified: float  # seconds since 1970


def stored_models(cache_dir: Path) -> list[StoredModel]:
    models = []
    for origin, entries in sorted(_entries_by_model(cache_dir).items()):
        files = _files(entries)
        modified = max((time for _, time, _ in files), default=0)
        models.append(StoredModel(*origin[:3], sum(size for size, _, _ in files), modified))
    return models


def conversions_of(cache_dir: Path, name: str) -> dict[Path, Origin]:
    """The entries that were made from a model with this name or path."""
    path = Path(name).expanduser().resolve()
    origins = {entry: recorded_origin(entry) for entry in sorted(cache_dir.glob("models/[!.]*/"))}
    return {at: one for at, one in origins.items() if one and (Path(one.name) == Path(name) or one.folder == str(path))}


def describe(conversions: dict[Path, Origin]) -> str:
    return ", ".join(f"{entry} ({origin.weights})" for entry, origin in conversions.items())


def remove(cache_dir: Path, name: str, weights: str | None = None) -> int:
    """Returns the bytes freed. A file that is hard-linked to Hugging Face's cache frees none."""
    models, folder = _entries_by_model(cache_dir), os.path.realpath(os.path.expanduser(name))  # noqa: PTH111
    named = [one for one in models if split_quant(name) == split_quant(one.name) or folder == one.folder]
    # int4 means int4-gptq only where there is no plain int4, so that either can be removed alone.
    exact = [one for one in named if weights in (None, one.weights)]
    chosen = exact or [one for one in named if one.weights.startswith(f"{weights}-")]
    if not chosen:
        wanted = f"{name} ({weights})" if weights else name
        known = ", ".join(sorted({f"{one.name} ({one.weights})" if one.weights else one.name for one in models}))
        raise StartupError(f"{wanted} is not in {cache_dir}, which holds {known or 'no models'}.")
    entries = [entry for origin in chosen for entry in models[origin]]
    freed = sum(size for size, _, links in _files(entries) if links == 1)
    for entry in reversed(entries):  # the model goes last, so that an interrupted removal can be repeated
        discard(entry)
    return freed


def _entries_by_model(cache_dir: Path) -> dict[Origin, list[Path]]:
    models: dict[Origin, list[Path]] = defaultdict(list)
    owners: dict[str, Origin] = {}
    for kind, pattern in _KINDS.items():
        for entry in sorted(cache_dir.glob(f"{kind}/[!.]*/")):
            if label := re.fullmatch(pattern + "-[0-9a-f]{16}", entry.name):
                owners[entry.name] = _recorded(entry, owners) or _guessed(label.groupdict(), models)
                models[owners[entry.name]].append(entry)
    return models


def _recorded(entry: Path, owners: dict[str, Origin]) -> Origin | None:
    if origin := recorded_origin(entry):
        return origin
    with suppress(OSError, ValueError, TypeError):
        owner = json.loads((entry / OWNER).read_text())
        return owners.get(Path(owner).name) or Origin(owner, READY_IR, folder=owner)
    return None


def _guessed(label: dict[str, str], known: Iterable[Origin]) -> Origin:
    """Entries of earlier versions have no record, but most have the model's name in theirs, with "--" for "/"."""
    guess = Origin(label.get("name", "").replace("--", "/") or "unknown", label.get("weights", ""))
    namesakes = [origin for origin in known if origin.name == guess.name]
    return namesakes[0] if len(namesakes) == 1 and not guess.weights else guess


def _files(entries: list[Path]) -> list[tuple[int, float, int]]:
    """The size, time and link count of each file, apart from our records."""
    found = []
    for path in (path for entry in entries for path in entry.rglob("[!.]*") if not path.is_dir()):
        with suppress(FileNotFoundError):  # another process is removing it
            found.append(path.lstat())
    return [(status.st_size, status.st_mtime, status.st_nlink) for status in found]
