"""Disk space that the SQLite store sets aside, since even opening it or deleting from it needs some."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vinotap_service.resources import MIB

_LEAST = 8 * MIB  # twice the write-ahead log's size at SQLite's automatic checkpoint
_STEP = 64 * 1024


class Reserve:
    """A file with no content. It grows by the largest row stored, since erasing a row takes as much room as the row.

    Its callers hold the store's lock.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def covering(self, row_bytes: int) -> Iterator[None]:
        """Around the writing of a row. Raises OSError unless it can grow by that much."""
        before = self._size()
        try:
            self._grow(_LEAST + row_bytes // MIB * MIB)
            yield
        except Exception:
            self._shrink(max(before, _LEAST))  # a row that is refused must not fill the disk
            raise

    def refill(self, size: int = _LEAST) -> None:
        """As far as the disk allows."""
        with suppress(OSError):
            self._grow(max(size, _LEAST))

    @contextmanager
    def released(self) -> Iterator[None]:
        size = self._size()
        self._shrink(0)
        try:
            yield
        finally:
            self.refill(size)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _grow(self, size: int) -> None:
        if (start := self._size()) < size:
            # Where a file system has no fallocate, glibc reads and writes instead, which it cannot in append mode.
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                for offset in range(start, size, _STEP):  # in steps, since a call that fails may keep nothing
                    os.posix_fallocate(file.fileno(), offset, min(_STEP, size - offset))

    def _shrink(self, size: int) -> None:
        if self._size() > size:
            os.truncate(self._path, size)
