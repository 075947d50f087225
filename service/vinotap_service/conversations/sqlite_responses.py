"""The tables of stored responses. Each function runs inside a transaction of SqliteStore.

They are added to a store of format 1, where a release that does not know them leaves them alone.
"""

import sqlite3
import time

from vinotap_service.conversations import store
from vinotap_service.conversations.store import Key, Response

# A chain has the id of its first response.
SCHEMA = """
CREATE TABLE IF NOT EXISTS chains (tenant TEXT, id TEXT, active_at REAL, PRIMARY KEY (tenant, id));
CREATE INDEX IF NOT EXISTS chains_by_age ON chains (active_at);
CREATE INDEX IF NOT EXISTS chains_by_tenant ON chains (tenant, active_at);
CREATE TABLE IF NOT EXISTS responses (
    tenant TEXT, chain TEXT, size INTEGER, id TEXT, previous_response_id TEXT, input BLOB, output BLOB, details BLOB,
    PRIMARY KEY (tenant, id),
    FOREIGN KEY (tenant, chain) REFERENCES chains ON DELETE CASCADE
);
CREATE INDEX IF NOT EXISTS responses_by_chain ON responses (tenant, chain, size);
CREATE TABLE IF NOT EXISTS response_totals (tenant TEXT PRIMARY KEY, size INTEGER);
CREATE TRIGGER IF NOT EXISTS responses_grow AFTER INSERT ON responses BEGIN
    INSERT INTO response_totals VALUES (new.tenant, new.size) ON CONFLICT DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER IF NOT EXISTS responses_shrink AFTER DELETE ON responses BEGIN
    UPDATE response_totals SET size = size - old.size WHERE tenant = old.tenant;
END;
"""
_LIVE = """
FROM responses AS r JOIN chains AS c ON (c.tenant, c.id) = (r.tenant, r.chain)
WHERE r.tenant = ? AND r.id = ? AND active_at > ?
"""


def read(db: sqlite3.Connection, key: Key, cutoff: float, details: bool = True) -> Response | None:
    query = f"SELECT r.id, previous_response_id, input, output{', details' * details} {_LIVE}"
    row = db.execute(query, (*key, cutoff)).fetchone()
    return Response(*row) if row else None


def read_chain(db: sqlite3.Connection, key: Key, cutoff: float) -> list[Response]:
    found: dict[str, Response] = {}
    while key.id not in found and (response := read(db, key, cutoff, details=False)):
        found[key.id], key = response, Key(key.tenant, response.previous_response_id)
    return list(reversed(found.values()))


def put(db: sqlite3.Connection, tenant: str, response: Response, room: int) -> bool:
    """False if its chain would be larger than `room`."""
    if known := read(db, Key(tenant, response.id), cutoff=0):
        if known != response:
            raise store.id_taken()
        return True
    query = "SELECT chain FROM responses WHERE tenant = ? AND id = ?"
    [chain] = db.execute(query, (tenant, response.previous_response_id)).fetchone() or [response.id]
    [size] = db.execute("SELECT total(size) FROM responses WHERE tenant = ? AND chain = ?", (tenant, chain)).fetchone()
    if size + response.size > room:
        return False
    upsert = "INSERT INTO chains VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET active_at = excluded.active_at"
    db.execute(upsert, (tenant, chain, time.time()))
    db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (tenant, chain, response.size, *response))
    evict(db, room, spared=Key(tenant, chain))
    return True


def delete(db: sqlite3.Connection, key: Key) -> bool:
    return db.execute("DELETE FROM responses WHERE tenant = ? AND id = ?", key).rowcount > 0


def expire(db: sqlite3.Connection, cutoff: float) -> None:
    db.execute("DELETE FROM chains WHERE active_at <= ?", [cutoff])


def purge(db: sqlite3.Connection, cutoff: float, rows: int) -> bool:
    """A step of `expire`: up to `rows` rows, responses before their chains. False if none was left."""
    old = "FROM chains WHERE active_at <= ?"
    steps = {"responses": f"FROM responses WHERE (tenant, chain) IN (SELECT tenant, id {old})", "chains": old}
    return any(
        db.execute(f"DELETE FROM {table} WHERE rowid IN (SELECT rowid {found} LIMIT ?)", (cutoff, rows)).rowcount
        for table, found in steps.items()
    )


def evict(db: sqlite3.Connection, room: int, spared: Key | None = None) -> None:
    """Until the responses fit `room`, drops the idlest chain of the tenant that holds the most."""
    idlest = "SELECT tenant, id FROM chains WHERE tenant = ? ORDER BY active_at LIMIT 2"
    while db.execute("SELECT total(size) FROM response_totals").fetchone()[0] > max(room, 0):
        tenants = db.execute("SELECT tenant FROM response_totals ORDER BY size DESC").fetchall()
        chain = next(one for tenant in tenants for one in db.execute(idlest, tenant).fetchall() if one != spared)
        db.execute("DELETE FROM chains WHERE tenant = ? AND id = ?", chain)
