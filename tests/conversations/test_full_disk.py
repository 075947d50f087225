"""The SQLite store on a file system that is really full."""

import asyncio
import os
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.conversations.test_stores import Blocking, reason_of
from tests.support.outages import SmallDisk
from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations.sqlite import SqliteStore
from vinotap_service.conversations.store import Key, Response, Totals
from vinotap_service.errors import Reason, RequestError

LARGE = 200_000


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "disk", 48) as disk:
        yield disk


@pytest.fixture
def store(disk):
    with asyncio.Runner() as runner:
        yield open_store(disk, runner)


def open_store(disk, runner):
    return Blocking(SqliteStore(StoreOptions(disk.path / "data", conversation_ttl=100)), runner)


def restarted(store, disk):
    """SQLite removes its log and the log's index as it closes, and something else takes their room."""
    file = store.store._file
    file._thread.submit(file._connection.close).result()
    disk.fill()
    return open_store(disk, store._runner)


def key(name):
    return Key("ann", str(name))


def add_until_refused(add):
    for count in range(10_000):
        try:
            add(count)
        except RequestError as error:
            refusal = error
            break
    assert (refusal.reason, "disk is full" in str(refusal)) == (Reason.STORE_FULL, True)
    return count


def is_on_disk(disk, text):
    # Not in this process: closing a file drops the locks that SQLite holds on it.
    return os.spawnlp(os.P_WAIT, "grep", "grep", "-rq", text, disk.path / "data") == 0


@pytest.mark.parametrize("restart", [False, True])
def test_it_refuses_turns_and_serves_reads_and_deletes_until_the_disk_is_freed(store, disk, restart):
    store.add(key("kept"), b"kept")
    store.add(key("gone"), b"a secret" * 1000)
    store.put_response("ann", Response("r", "", b"a secret"))
    disk.fill()
    added = add_until_refused(lambda count: store.add(key("kept"), bytes(LARGE)))
    disk.fill()
    store = restarted(store, disk) if restart else store
    assert store.read(key("new"), "t").disk_room < 100
    assert reason_of(store.add, key("new"), bytes(LARGE)) is Reason.STORE_FULL
    assert reason_of(store.put_response, "ann", Response("s", "r", bytes(LARGE))) is Reason.STORE_FULL
    assert store.read(key("kept"), None).turns == [b"kept", *[bytes(LARGE)] * added]
    assert [head.id for head in store.page("ann", "", 9)] == ["gone", "kept"]
    assert (store.read_chain(key("r"))[0].input, store.read_chain(key("s"))) == (b"a secret", [])
    assert is_on_disk(disk, "a secret")
    assert (store.delete(key("gone")), store.delete_response(key("r"))) == (True, True)
    assert not is_on_disk(disk, "a secret")
    assert store.sweep() == Totals(1, 0, 4 + LARGE * added)
    disk.free()
    assert store.read(key("new"), "t").disk_room > LARGE
    store.add(key("new"), bytes(LARGE))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("how", ["deleted", "expired"])
def test_a_store_that_filled_the_disk_recovers_when_its_turns_go(store, disk, monkeypatch, how, restart):
    """One conversation holds all, which is several times the reserve."""
    count = add_until_refused(lambda count: store.add(key("long"), b"a secret" * (LARGE // 8)))
    assert count * LARGE > 30e6
    disk.fill()
    store = restarted(store, disk) if restart else store
    if how == "deleted":
        assert store.delete(key("long"))
    else:
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 101)
    disk.fill()
    assert store.read(key("new"), "t").disk_room > LARGE
    store.add(key("new"))
    assert store.sweep() == Totals(1, how == "expired", 4)
    assert not is_on_disk(disk, "a secret")
    assert add_until_refused(lambda count: store.add(key("new"), bytes(LARGE))) >= count - 1


def test_responses_that_filled_the_disk_expire_too(store, disk, monkeypatch):
    def put(count, name="r"):
        store.put_response("ann", Response(f"{name}{count}", f"{name}{count - 1}" if count else "", bytes(LARGE)))

    count = add_until_refused(put)
    assert len(store.read_chain(key(f"r{count - 1}"))) == count > 100
    disk.fill()
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 101)
    assert add_until_refused(lambda count: put(count, "s")) >= count - 1


@pytest.mark.parametrize("reserve_mb", [None, 1])
def test_a_turn_larger_than_the_least_reserve_can_be_deleted(store, disk, reserve_mb):
    """With less of a reserve than it had, it is not overwritten."""
    store.add(key("large"), b"a secret" * 1_300_000)
    store = restarted(store, disk)
    if reserve_mb:
        os.truncate(disk.path / "data/conversations.reserve", reserve_mb << 20)
        disk.fill()
    assert store.delete(key("large"))
    assert store.sweep() == Totals(0, 0, 0)
    assert is_on_disk(disk, "a secret") == bool(reserve_mb)
    store.add(key("new"), bytes(LARGE))


def test_a_refused_turn_leaves_the_disk_as_free_as_it_was(store, disk):
    store.add(key("a"))
    assert reason_of(store.add, key("a"), bytes(30 << 20)) is Reason.STORE_FULL
    assert os.statvfs(disk.path).f_bfree * os.statvfs(disk.path).f_frsize > 39 << 20


def test_with_no_reserve_yet_it_reads_on_a_full_disk(store, disk):
    disk.fill()
    assert (store.page("ann", "", 9), store.delete(key("trip")), store.read(key("a"), "t").disk_room) == ([], False, 0)
    assert reason_of(store.add, key("a")) is Reason.STORE_FULL
    disk.free()
    with closing(sqlite3.connect(disk.path / "data/conversations.db")) as db:
        db.executescript(Path(__file__).with_name("format1.sql").read_text())
        db.executescript(f"PRAGMA journal_mode = WAL; UPDATE conversations SET active_at = {time.time()}")
    disk.fill()
    assert len(store.read(key("trip"), None).turns) == 1
    assert reason_of(store.add, key("trip")) is Reason.STORE_FULL
    disk.free()
    store.add(key("trip"))


def test_two_writers_keep_just_what_was_acknowledged_while_the_disk_fills_and_is_freed(disk):
    def work(seed):
        rng, expected, refusals = random.Random(seed), {}, 0
        with asyncio.Runner() as runner:
            store = open_store(disk, runner)
            store.sweep()
            for step in range(300):
                if seed == 0 and step % 100 in (10, 90):
                    disk.fill() if step % 100 == 10 else disk.free()
                name, turn = key((seed, rng.randrange(6))), rng.randbytes(rng.choice([50, 5000, LARGE]))
                if rng.random() < 0.1:
                    assert store.delete(name) == bool(expected.pop(name, None))
                    continue
                refusals += 1
                with suppress(RequestError):
                    store.add(name, turn)
                    expected.setdefault(name, []).append(turn)
                    refusals -= 1
                assert store.read(name, None).turns == expected.get(name, [])
        return refusals

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(work, range(2))) > 0
    with closing(sqlite3.connect(disk.path / "data/conversations.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_it_stores_turns_on_a_file_system_without_fallocate(tmp_path):
    with SmallDisk(tmp_path / "disk", 48, "ramfs") as disk, asyncio.Runner() as runner:
        store = open_store(disk, runner)
        store.add(key("kept"), b"kept")
        assert store.read(key("kept"), None).turns == [b"kept"]
