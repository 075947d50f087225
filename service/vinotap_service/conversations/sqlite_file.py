"""Opens the SQLite store and runs its transactions, also on a full disk.

Every write goes to the write-ahead log first, and a checkpoint that empties the log may have to grow the file. So with
no free space nothing can be deleted. Hence the reserve: a write that finds the disk full borrows it, and gives it back.
"""

import asyncio
import errno
import math
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from vinotap_service.conversations import store
from vinotap_service.conversations.records import FORMAT
from vinotap_service.conversations.reserve import Reserve
from vinotap_service.errors import gist

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]
Purge = Callable[[sqlite3.Connection, int], bool]

_PATIENCE_SECONDS, _POLL_SECONDS = 10, 0.002
_PURGE_ROWS = 256
_LOG_OVERHEAD = 64 * 1024  # the pages of tables and indexes that even a small write changes


class SqliteFile:
    """`additions` is run on every store of this format. `purge` deletes up to so many expired rows, or is False."""

    def __init__(self, path: Path, schema: str, additions: str, purge: Purge) -> None:
        self._path, self._schema, self._additions, self._purge = path, schema, additions, purge
        self._reserve = Reserve(path.with_suffix(".reserve"))
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Work[Result]) -> Result:
        def run() -> Result:
            with _unless_full():
                return _transact(self._connect(), work, "BEGIN")
            with closing(self._connect_without_writing()) as db:
                return _transact(db, work, "BEGIN")

        return await self._run(run)

    async def add(self, work: Work[Result], size: int) -> Result:
        """For a row of `size` bytes. On a full disk, it must fit into the pages that deleted rows have left."""

        def without_growing(db: sqlite3.Connection) -> Result:
            pages, result = _pragma(db, "page_count"), work(db)
            if _pragma(db, "page_count") > pages:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return result

        def run() -> Result:
            db = self._connect()
            with self._lock():
                with _unless_full(), self._reserve.covering(size):
                    return _transact(db, work)
                with _unless_full():
                    _empty_log(db)  # which may be all that filled the disk
                    with self._reserve.covering(size):
                        return _transact(db, work)
                with self._borrowing(db):
                    self._purge_in_steps(db)
                    return _transact(db, without_growing)

        return await self._run(run)

    async def remove(self, work: Work[Result], expire: Work[Result] | None = None, erase: bool = True) -> Result:
        """On a full disk `expire` runs instead, which only marks rows as expired. They are then deleted in steps."""

        def run() -> Result:
            db = self._connect()
            with self._lock():
                self._reserve.refill()
                with _unless_full():
                    result = _transact(db, work)
                    if erase:  # the log would still hold the deleted text
                        self._erase_log(db)
                    return result
                with self._borrowing(db):
                    self._purge_in_steps(db)
                    result = _remove_tightly(db, expire or work)
                    self._purge_in_steps(db)
                    return result

        return await self._run(run)

    def room(self, db: sqlite3.Connection) -> float:
        """There is no use in trying to add a row of more bytes than this."""
        disk, log = os.statvfs(self._path.parent), Path(f"{self._path}-wal")
        if not disk.f_blocks:  # the file system does not say
            return math.inf
        free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
        reusable = _pragma(db, "freelist_count") * _pragma(db, "page_size")
        return max(free + _size_of(log) - _LOG_OVERHEAD, 0) + reusable

    async def _run(self, run: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except (sqlite3.Error, OSError) as error:
            raise (
                store.disk_full() if _is_full(error) else store.unavailable(f"{gist(error)} (--data-dir)")
            ) from error

    def _lock(self) -> AbstractContextManager[object]:
        """Keeps other processes from changing the journal mode, or from taking back a reserve that is in use."""
        return FileLock(self._path.with_suffix(".lock")).acquire(_PATIENCE_SECONDS, _POLL_SECONDS)

    @contextmanager
    def _borrowing(self, db: sqlite3.Connection) -> Iterator[None]:
        with self._reserve.released():
            db.execute("PRAGMA temp_store = MEMORY")  # temporary files may be on the same disk
            with suppress(sqlite3.Error):
                _empty_log(db)
            try:
                yield
            finally:
                with suppress(sqlite3.Error):  # what was committed must not be reported as failed
                    _empty_log(db)
                    db.execute("PRAGMA temp_store = DEFAULT")

    def _erase_log(self, db: sqlite3.Connection) -> None:
        with suppress(sqlite3.Error, OSError):
            with _unless_full():
                _empty_log(db)
                return
            with self._reserve.released():
                _empty_log(db)

    def _purge_in_steps(self, db: sqlite3.Connection) -> None:
        """Each step's log must fit into the reserve. What is left stays expired, for a later sweep."""
        rows = _PURGE_ROWS

        def step(db: sqlite3.Connection) -> bool:
            return self._purge(db, rows)

        with suppress(sqlite3.Error):
            while rows > 1:
                with _unless_full():
                    while _transact(db, step):
                        _empty_log(db)
                    return
                _empty_log(db)
                rows //= 4
            while _remove_tightly(db, step):
                _empty_log(db)

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._lock():
                with _unless_full():
                    self._connection = self._open()
                if not self._connection:
                    with self._reserve.released():
                        self._connection = self._open()
        return self._connection

    def _open(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._path.touch(0o600)
        with ExitStack() as on_failure:
            db = on_failure.enter_context(closing(sqlite3.connect(self._path, _PATIENCE_SECONDS, isolation_level=None)))
            db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            if not _pragma(db, "user_version"):
                db.executescript(f"PRAGMA journal_mode = WAL; {self._schema}")
            if _pragma(db, "user_version") == FORMAT:
                db.executescript(self._additions)
            on_failure.pop_all()
        return db

    def _connect_without_writing(self) -> sqlite3.Connection:
        """For a disk that filled before there was a reserve."""
        if not _size_of(self._path):
            db = sqlite3.connect(":memory:", isolation_level=None)
            db.executescript(self._schema + self._additions)
            return db
        db = sqlite3.connect(self._path, _PATIENCE_SECONDS, isolation_level=None)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # so the log's index is in memory, and not in a file
        return db


def _transact(db: sqlite3.Connection, work: Work[Result], begin: str = "BEGIN IMMEDIATE") -> Result:
    with db:
        db.execute(begin)
        store.require_format(_pragma(db, "user_version"))  # a later release may have migrated it meanwhile
        return work(db)


def _remove_tightly(db: sqlite3.Connection, work: Work[Result]) -> Result:
    """If there is no room to overwrite what it deletes, that stays in the file's free pages until they are reused."""
    with _unless_full():
        return _transact(db, work)
    _empty_log(db)
    db.execute("PRAGMA secure_delete = FAST")
    try:
        return _transact(db, work)
    finally:
        db.execute("PRAGMA secure_delete = ON")


def _empty_log(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@contextmanager
def _unless_full() -> Iterator[None]:
    """If the disk is full, skips the rest of the block."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if not _is_full(error):
            raise


def _is_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
