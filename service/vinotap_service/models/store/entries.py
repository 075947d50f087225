"""Cache entries that neither an interrupted nor a concurrent run can corrupt, and that are built again if damaged."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from vinotap_service.errors import StartupError
from vinotap_service.models.store import checksums

log = logging.getLogger(__name__)

ORIGIN, OWNER = ".origin", ".owner"  # records in an entry: a model's `Origin`, or the IR folder it was derived from
READY_IR = "ready"  # in place of the weights of a model that we did not convert
GPTQ = "int4-gptq"  # in place of int4, for weights that were calibrated


class Origin(NamedTuple):
    name: str  # as the operator gave it
    weights: str = ""
    revision: str = ""
    folder: str = ""  # absolute; empty for a hub model


class CacheError(StartupError):
    """The cache cannot be written."""


def entry_name(label: str, *identity: object) -> str:
    readable = re.sub(r"[^\w.-]+", "--", label, flags=re.ASCII).strip("-.")[-80:]
    return f"{readable}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def stamp(file: Path) -> tuple[int, int]:
    """A file's size and modification time, for an entry's identity."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def build_once(entry: Path, build: Callable[[Path], None], owner: Path | None = None, verify: bool = True) -> None:
    """Makes the folder `entry` unless it exists undamaged. It is built under another name, so it is never half made.

    `owner` is the folder of the IR from which the entry is derived. `vinotap rm` removes the two together.
    `verify=False` skips the checksums, for an entry that the same load has verified already.
    """
    try:
        if not (is_intact(entry) if verify else entry.is_dir()):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _locked(entry):
                if not entry.is_dir():
                    _build(entry, build)
    except OSError as error:
        raise CacheError(
            f"Cannot write to {entry.parent}: {error.strerror or error}; make room or choose another --cache-dir."
        ) from error
    if owner:
        note(entry / OWNER, str(owner.resolve()))


def is_intact(entry: Path) -> bool:
    """Whether the entry exists and matches its checksums. A damaged one is removed, with all derived from it."""
    if not entry.is_dir():
        return False
    with suppress(OSError):  # it is tried again below
        if not checksums.find_damage(entry):
            return entry.is_dir()
    try:
        with _locked(entry):  # another process may have built it again meanwhile
            if entry.is_dir() and (damage := checksums.find_damage(entry)):
                log.warning("%s, so it is built again", damage)
                for derived in _derived_from(entry):
                    discard(derived)
                _remove(entry)
    except OSError as error:
        raise CacheError(
            f"{entry} is damaged or unreadable, and cannot be replaced: {error.strerror or error}; "
            "delete it, or choose another --cache-dir."
        ) from error
    return entry.is_dir()


def note(file: Path, value: object) -> None:
    """Adds a record to an entry that lacks it. The entry works without one, so a read-only cache is no error."""
    with suppress(OSError), file.open("x") as record:
        json.dump(value, record)


def recorded_origin(entry: Path) -> Origin | None:
    with suppress(OSError, ValueError, TypeError):
        return Origin(*json.loads((entry / ORIGIN).read_text()))
    return None


def discard(entry: Path) -> None:
    try:
        with _locked(entry):
            _remove(entry)
    except OSError as error:
        raise CacheError(f"Cannot remove {entry}: {error.strerror or error}; check its permissions.") from error


def _remove(entry: Path) -> None:
    """Renames the entry before deleting it, so that an interruption cannot leave half of it in use."""
    with suppress(FileNotFoundError):
        entry.rename(entry.with_name(f".removed-{uuid.uuid4().hex}"))
    for removed in entry.parent.glob(".removed-*"):  # with any that an interrupted run left
        shutil.rmtree(removed, ignore_errors=True)


def _derived_from(entry: Path) -> list[Path]:
    derived = []
    for record in entry.parent.parent.glob(f"*/[!.]*/{OWNER}"):
        with suppress(OSError, ValueError, TypeError):
            if Path(json.loads(record.read_text())).name == entry.name:
                derived.append(record.parent)
    return derived


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """The lock's file is deleted by its holder. So a process that waited on it starts over, with a new file."""
    path = entry.with_name(f".{entry.name}.lock")
    while True:
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that is preparing the same model")
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    prefix = f".{entry.name}.partial-"
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A new name each time, in case a killed run's converter is still writing to the old one.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent, ignore_cleanup_errors=True) as scratch:
        staged = Path(scratch) / "entry"
        staged.mkdir()
        build(staged)
        checksums.record(staged)
        for path in staged.rglob("*"):
            _flush(path)
        _flush(staged)
        staged.rename(entry)


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the renamed folder with empty files."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
