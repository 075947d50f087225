"""Cache entries that neither an interrupted nor a concurrent run can corrupt."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from vinotap_service.errors import StartupError

log = logging.getLogger(__name__)


class CacheError(StartupError):
    """The cache cannot be written."""


def entry_name(label: str, *identity: object) -> str:
    readable = re.sub(r"[^\w.-]+", "--", label, flags=re.ASCII).strip("-.")[-80:]
    return f"{readable}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def stamp(file: Path) -> tuple[int, int]:
    """Changes when the file does."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def build_once(entry: Path, build: Callable[[Path], None]) -> None:
    """Makes the folder `entry` unless it exists. It is built apart, then renamed, so if it exists it is whole."""
    if entry.is_dir():
        return
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _acquired(FileLock(entry.with_name(f".{entry.name}.lock"))):
            if not entry.is_dir():
                _build(entry, build)
    except OSError as error:
        raise CacheError(
            f"Cannot write to {entry.parent}: {error.strerror or error}; make room or choose another --cache-dir."
        ) from error


def _acquired(lock: FileLock) -> AbstractContextManager[object]:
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
