"""Conversations and responses in one SQLite file, which the processes of one machine can share."""

import math
import sqlite3
import time

from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import sqlite_responses, store
from vinotap_service.conversations.records import FORMAT
from vinotap_service.conversations.sqlite_file import SqliteFile
from vinotap_service.conversations.store import Head, Key, Response, Snapshot, Totals
from vinotap_service.resources import MIB

_DELETED = -math.inf  # as `active_at`, until the conversation's rows are gone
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
        self._file = SqliteFile(options.data_dir / "conversations.db", _SCHEMA, sqlite_responses.SCHEMA, self._purge)

    async def read(self, key: Key, turn_id: str | None) -> Snapshot:
        def work(db: sqlite3.Connection) -> Snapshot:
            # What has expired gives its room to the next turn.
            room = math.inf if self._has_expired(db) else self._file.room(db)
            if not (head := self._head(db, key)).turns:
                return Snapshot(head, _size(db), disk_room=room)
            query = "SELECT data FROM turns WHERE tenant = ? AND conversation = ? AND"
            turns = db.execute(f"{query} number > ? ORDER BY number", (*key, head.dropped_turns if turn_id else 0))
            [repeated] = db.execute(f"{query} id = ?", (*key, turn_id)).fetchone() or [None]
            return Snapshot(head, _size(db), [data for (data,) in turns], repeated, room)

        return await self._file.read(work)

    async def append(self, key: Key, expected_version: str, head: Head, turn_id: str, turn: bytes) -> None:
        def work(db: sqlite3.Connection) -> None:
            self._expire(db)
            if (old := self._head(db, key)).version != expected_version:
                raise store.conflict()
            db.execute("DELETE FROM turns WHERE tenant = ? AND conversation = ? AND number >= ?", (*key, head.turns))
            if len(turn) > self._room(db):
                raise store.full(self._options.store_mb)
            sqlite_responses.evict(db, self._room(db) - len(turn))
            # Not REPLACE, which would delete the turns with the old row.
            values = f"({', '.join('?' * (1 + len(head)))})"
            upsert = f"INSERT INTO conversations VALUES {values} ON CONFLICT DO UPDATE SET (tenant, {_HEAD}) = {values}"
            db.execute(upsert, (key.tenant, *head._replace(title=old.title or head.title)) * 2)
            db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", (*key, head.turns, turn_id, turn))

        await self._file.add(work, len(turn) + len(head.system))

    async def rename(self, key: Key, title: str) -> bool:
        query = "UPDATE conversations SET title = ? WHERE tenant = ? AND id = ? AND active_at > ?"
        return await self._file.add(lambda db: db.execute(query, (title, *key, self._cutoff())).rowcount > 0, 0)

    async def delete(self, key: Key) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            self._expire(db)
            return db.execute("DELETE FROM conversations WHERE tenant = ? AND id = ?", key).rowcount > 0

        def expire(db: sqlite3.Connection) -> bool:
            query = "UPDATE conversations SET active_at = ?, system = x'' WHERE tenant = ? AND id = ? AND active_at > ?"
            return db.execute(query, (_DELETED, *key, self._cutoff())).rowcount > 0

        is_stored = await self._file.read(lambda db: self._head(db, key).turns > 0)
        return is_stored and await self._file.remove(work, expire)

    async def page(self, tenant: str, after: str, limit: int) -> list[Head]:
        query = f"SELECT {_HEAD} FROM conversations WHERE tenant = ? AND id > ? AND active_at > ? ORDER BY id LIMIT ?"
        values = tenant, after, self._cutoff(), limit
        return await self._file.read(lambda db: [Head(*row) for row in db.execute(query, values)])

    async def put_response(self, tenant: str, response: Response) -> None:
        def work(db: sqlite3.Connection) -> None:
            self._expire(db)
            if not sqlite_responses.put(db, tenant, response, self._room(db)):
                raise store.full(self._options.store_mb)

        await self._file.add(work, response.size)

    async def read_response(self, key: Key) -> Response | None:
        return await self._file.read(lambda db: sqlite_responses.read(db, key, self._cutoff()))

    async def read_chain(self, key: Key) -> list[Response]:
        return await self._file.read(lambda db: sqlite_responses.read_chain(db, key, self._cutoff()))

    async def delete_response(self, key: Key) -> bool:
        is_stored = await self.read_response(key) is not None
        return is_stored and await self._file.remove(lambda db: sqlite_responses.delete(db, key))

    async def sweep(self) -> Totals:
        def work(db: sqlite3.Connection) -> Totals:
            self._expire(db)
            return Totals(
                *db.execute("SELECT (SELECT count(*) FROM conversations), expired, size_bytes FROM totals").fetchone()
            )

        return await self._file.remove(work, erase=False)

    def _cutoff(self) -> float:
        return time.time() - self._options.conversation_ttl

    def _room(self, db: sqlite3.Connection) -> int:
        """The bytes that conversations leave."""
        return self._options.store_mb * MIB - _size(db)

    def _head(self, db: sqlite3.Connection, key: Key) -> Head:
        query = f"SELECT {_HEAD} FROM conversations WHERE tenant = ? AND id = ? AND active_at > ?"
        return Head(*db.execute(query, (*key, self._cutoff())).fetchone() or [key.id])

    def _has_expired(self, db: sqlite3.Connection) -> bool:
        query = "SELECT 1 FROM conversations WHERE active_at <= ? LIMIT 1"
        return bool(db.execute(query, [self._cutoff()]).fetchall())

    def _expire(self, db: sqlite3.Connection) -> None:
        query = "DELETE FROM conversations WHERE active_at <= ? RETURNING active_at"
        _count_expired(db, db.execute(query, [self._cutoff()]).fetchall())
        sqlite_responses.expire(db, self._cutoff())

    def _purge(self, db: sqlite3.Connection, rows: int) -> bool:
        """A step of `_expire`: up to `rows` rows, children before their parents. False if none was left."""
        old = "FROM conversations WHERE active_at <= ?"
        turns = f"SELECT rowid FROM turns WHERE (tenant, conversation) IN (SELECT tenant, id {old}) LIMIT ?"
        values = self._cutoff(), rows
        if db.execute(f"DELETE FROM turns WHERE rowid IN ({turns})", values).rowcount:
            return True
        query = f"DELETE FROM conversations WHERE rowid IN (SELECT rowid {old} LIMIT ?) RETURNING active_at"
        return _count_expired(db, db.execute(query, values).fetchall()) or sqlite_responses.purge(db, *values)


def _count_expired(db: sqlite3.Connection, removed: list[tuple[float]]) -> bool:
    """True if any conversation was removed."""
    if count := sum(active_at != _DELETED for (active_at,) in removed):
        db.execute("UPDATE totals SET expired = expired + ?", [count])
    return bool(removed)


def _size(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT size_bytes FROM totals").fetchone()[0])
