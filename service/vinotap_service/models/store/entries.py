"""Cache entries that neither an interrupted nor a concurrent run can corrupt."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from vinotap_service.errors import StartupError

log = logging.getLogger(__name__)

ORIGIN, OWNER = ".origin", ".owner"  # records in an entry: a model's `Origin`, or the IR folder it was derived from
READY_IR = "ready"  # in place of the weights of a model that we did not convert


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


def build_once(entry: Path, build: Callable[[Path], None], owner: Path | None = None) -> None:
    """Makes the folder `entry` unless it exists. It is built under another name, so if it exists it is whole.

    `owner` is the folder of the IR from which the entry is derived. `vinotap rm` removes the two together.
    """
    try:
        if not entry.is_dir():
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


def note(file: Path, value: object) -> None:
    """Adds a record to an entry that lacks it. The entry works without one, so a read-only cache is no error."""
    with suppress(OSError), file.open("x") as record:
        json.dump(value, record)


def discard(entry: Path) -> None:
    """Renames the entry before deleting it, so that an interruption cannot leave half of it in use."""
    try:
        with _locked(entry), suppress(FileNotFoundError):
            entry.rename(entry.with_name(f".removed-{uuid.uuid4().hex}"))
    except OSError as error:
        raise CacheError(f"Cannot remove {entry}: {error.strerror or error}; check its permissions.") from error
    for removed in entry.parent.glob(".removed-*"):  # with any that an interrupted run left
        shutil.rmtree(removed, ignore_errors=True)


def _locked(entry: Path) -> AbstractContextManager[object]:
    lock = FileLock(entry.with_name(f".{entry.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process that is preparing the same model")
        return lock.acquire()


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    prefix = f".{entry.name}.partial-"
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A new name each time, in case a killed run's converter is still writing to the old one.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent, ignore_cleanup_errors=True) as scratch:
        staged = Path(scratch) / "entry"
        staged.mkdir()
        build(staged)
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
