"""Conversations and responses in one SQLite file, which the processes of one machine can share."""

import asyncio
import errno
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TypeVar

from filelock import FileLock

from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import sqlite_responses, store
from vinotap_service.conversations.records import FORMAT
from vinotap_service.conversations.store import Head, Key, Response, Snapshot, Totals
from vinotap_service.errors import gist
from vinotap_service.resources import MIB

Result = TypeVar("Result")

_PATIENCE_SECONDS = 10
_HEAD = ", ".join(Head._fields)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE conversations (
    tenant TEXT, id TEXT, version TEXT, turns INTEGER, dropped_turns INTEGER, system BLOB, title TEXT, active_at REAL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX by_age ON conversations (active_at);
CREATE TABLE turns (
    tenant TEXT, conversation TEXT, number INTEGER, id TEXT, data BLOB,
    PRIMARY KEY (tenant, conversation, number),
    UNIQUE (tenant, conversation, id),
    FOREIGN KEY (tenant, conversation) REFERENCES conversations ON DELETE CASCADE
);
CREATE TABLE totals (size_bytes INTEGER, expired INTEGER);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER grow AFTER INSERT ON turns BEGIN UPDATE totals SET size_bytes = size_bytes + length(new.data); END;
CREATE TRIGGER shrink AFTER DELETE ON turns BEGIN UPDATE totals SET size_bytes = size_bytes - length(old.data); END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class SqliteStore:
    def __init__(self, options: StoreOptions) -> None:
        self._options = options
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None

    async def read(self, key: Key, turn_id: str | None) -> Snapshot:
        def work(db: sqlite3.Connection) -> Snapshot:
            if not (head := self._head(db, key)).turns:
                return Snapshot(head, _size(db))
            query = "SELECT data FROM turns WHERE tenant = ? AND conversation = ? AND"
            turns = db.execute(f"{query} number > ? ORDER BY number", (*key, head.dropped_turns if turn_id else 0))
            [repeated] = db.execute(f"{query} id = ?", (*key, turn_id)).fetchone() or [None]
            return Snapshot(head, _size(db), [data for (data,) in turns], repeated)

        return await self._transact(work)

    async def append(self, key: Key, expected_version: str, head: Head, turn_id: str, turn: bytes) -> None:
        def work(db: sqlite3.Connection) -> None:
            self._expire(db)
            if self._head(db, key).version != expected_version:
                raise store.conflict()
            if len(turn) > self._room(db):
                raise store.full(self._options.store_mb)
            sqlite_responses.evict(db, self._room(db) - len(turn))
            # Not REPLACE, which would delete the turns with the old row.
            values = f"({', '.join('?' * (1 + len(head)))})"
            upsert = f"INSERT INTO conversations VALUES {values} ON CONFLICT DO UPDATE SET (tenant, {_HEAD}) = {values}"
            db.execute(upsert, (key.tenant, *head) * 2)
            db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", (*key, head.turns, turn_id, turn))

        await self._transact(work, writes=True)

    async def delete(self, key: Key) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            self._expire(db)
            return db.execute("DELETE FROM conversations WHERE tenant = ? AND id = ?", key).rowcount > 0

        return await self._transact(work, writes=True, erases=True)

    async def page(self, tenant: str, after: str, limit: int) -> list[Head]:
        query = f"SELECT {_HEAD} FROM conversations WHERE tenant = ? AND id > ? AND active_at > ? ORDER BY id LIMIT ?"
        values = tenant, after, self._cutoff(), limit
        return await self._transact(lambda db: [Head(*row) for row in db.execute(query, values)])

    async def put_response(self, tenant: str, response: Response) -> None:
        def work(db: sqlite3.Connection) -> None:
            self._expire(db)
            if not sqlite_responses.put(db, tenant, response, self._room(db)):
                raise store.full(self._options.store_mb)

        await self._transact(work, writes=True)

    async def read_response(self, key: Key) -> Response | None:
        return await self._transact(lambda db: sqlite_responses.read(db, key, self._cutoff()))

    async def read_chain(self, key: Key) -> list[Response]:
        return await self._transact(lambda db: sqlite_responses.read_chain(db, key, self._cutoff()))

    async def delete_response(self, key: Key) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            self._expire(db)
            return sqlite_responses.delete(db, key)

        return await self._transact(work, writes=True, erases=True)

    async def sweep(self) -> Totals:
        def work(db: sqlite3.Connection) -> Totals:
            self._expire(db)
            return Totals(
                *db.execute("SELECT (SELECT count(*) FROM conversations), expired, size_bytes FROM totals").fetchone()
            )

        return await self._transact(work, writes=True)

    def _cutoff(self) -> float:
        return time.time() - self._options.conversation_ttl

    def _room(self, db: sqlite3.Connection) -> int:
        """The bytes that conversations leave."""
        return self._options.store_mb * MIB - _size(db)

    def _head(self, db: sqlite3.Connection, key: Key) -> Head:
        query = f"SELECT {_HEAD} FROM conversations WHERE tenant = ? AND id = ? AND active_at > ?"
        return Head(*db.execute(query, (*key, self._cutoff())).fetchone() or [key.id])

    def _expire(self, db: sqlite3.Connection) -> None:
        if count := db.execute("DELETE FROM conversations WHERE active_at <= ?", [self._cutoff()]).rowcount:
            db.execute("UPDATE totals SET expired = expired + ?", [count])
        sqlite_responses.expire(db, self._cutoff())

    async def _transact(
        self, work: Callable[[sqlite3.Connection], Result], writes: bool = False, erases: bool = False
    ) -> Result:
        def run() -> Result:
            self._connection = db = self._connection or self._open()
            with db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                store.require_format(_format(db))  # a later release may have migrated it meanwhile
                result = work(db)
            if erases and result:  # the write-ahead log would still hold the deleted text
                with suppress(sqlite3.Error):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return result

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", None), getattr(error, "errno", None)
            is_full = code[0] in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE) or code[1] == errno.ENOSPC
            raise (store.out_of_room if is_full else store.unavailable)(f"{gist(error)} (--data-dir)") from error

    def _open(self) -> sqlite3.Connection:
        self._options.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        path = self._options.data_dir / "conversations.db"
        # SQLite does not wait for another process that is changing the journal mode.
        with FileLock(path.with_suffix(".lock"), _PATIENCE_SECONDS):
            if not path.exists():
                path.touch(0o600)
            with closing(sqlite3.connect(path, _PATIENCE_SECONDS)) as db:
                if not _format(db):
                    db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
                if _format(db) == FORMAT:
                    db.executescript(sqlite_responses.SCHEMA)
        db = sqlite3.connect(path, _PATIENCE_SECONDS, isolation_level=None)
        db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        return db


def _format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _size(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT size_bytes FROM totals").fetchone()[0])
