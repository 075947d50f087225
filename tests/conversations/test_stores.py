"""Both stores keep the same promises."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.valkey import Valkey
from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import records
from vinotap_service.conversations.redis import RedisStore
from vinotap_service.conversations.sqlite import SqliteStore
from vinotap_service.conversations.store import Head, Key, Totals
from vinotap_service.errors import Reason, RequestError

KEY = Key("ann", "a'; DROP TABLE turns; \0 \U0001f422")


class Blocking:
    def __init__(self, store, runner):
        self.store, self._runner = store, runner

    def __getattr__(self, name):
        return lambda *arguments: self._runner.get_loop().run_until_complete(getattr(self.store, name)(*arguments))

    def stop_growing(self):
        file = self.store._file
        file._thread.submit(file._connection.execute, "PRAGMA max_page_count = 1").result()

    def add(self, key, data=b"turn", age=0, dropped=0):
        old = next((head for head in self.page(key.tenant, "", 1000) if head.id == key.id), Head(key.id))
        head = Head(key.id, f"v{time.time_ns()}", old.turns + 1, dropped, active_at=time.time() - age)
        self.append(key, old.version, head, f"t{head.turns}", data)


@pytest.fixture(params=["sqlite", "valkey"])
def place(request, tmp_path):
    with asyncio.Runner() as runner, Valkey(tmp_path) as valkey:

        def open_store(**changes):
            options = replace(StoreOptions(tmp_path / "data", conversation_ttl=100, store_mb=1), **changes)
            return Blocking(
                SqliteStore(options) if request.param == "sqlite" else RedisStore(valkey.url, options), runner
            )

        yield SimpleNamespace(
            open=open_store, valkey=request.param == "valkey" and valkey, file=tmp_path / "data/conversations.db"
        )


def reason_of(call, *arguments):
    with pytest.raises(RequestError) as caught:
        call(*arguments)
    return caught.value.reason


def test_a_new_turn_reads_only_those_in_the_prompt_but_finds_any_repeat(place):
    store = place.open()
    for number in range(4):
        store.add(KEY, b"%d" % number, dropped=min(number, 2))
    assert store.read(KEY, None).turns == [b"0", b"1", b"2", b"3"]
    assert (store.read(KEY, "new").turns, store.read(KEY, "new").repeated) == ([b"2", b"3"], None)
    assert store.read(KEY, "t1").repeated == b"0"


def test_of_two_writers_only_one_wins_also_after_a_deletion(place):
    ours, theirs = place.open(), place.open()
    ours.add(KEY)
    seen = ours.read(KEY, None).head
    assert theirs.delete(KEY)
    theirs.add(KEY, b"theirs")
    for version in ("", seen.version):
        assert (
            reason_of(ours.append, KEY, version, seen._replace(version="x", turns=2), "x", b"ours") is Reason.CONFLICT
        )
    assert ours.read(KEY, None).turns == [b"theirs"]


def test_a_turn_replaces_those_from_its_number_on_and_gets_their_room(place):
    store = place.open()
    for data in (b"one", bytes(700_000), b"three"):
        store.add(KEY, data)
    head = store.read(KEY, None).head
    store.append(KEY, head.version, head._replace(version="x", turns=2), "new", bytes(600_000))
    assert store.read(KEY, None).turns == [b"one", bytes(600_000)]
    assert [bool(store.read(KEY, name).repeated) for name in ("t1", "t2", "t3", "new")] == [True, False, False, True]
    too_large = "x", head._replace(version="y", turns=2), "large", bytes(1_100_000)
    assert reason_of(store.append, KEY, *too_large) is Reason.STORE_FULL
    assert store.sweep() == Totals(1, 0, 600_003)
    store.delete(KEY)
    assert store.sweep() == Totals(0, 0, 0)


def test_a_new_title_outlasts_a_turn_that_was_being_made_and_moves_no_expiry(place):
    store = place.open()
    assert not store.rename(KEY, "Nothing")
    store.add(KEY, age=50)
    head = store.read(KEY, None).head
    assert store.rename(KEY, "Mine \U0001f422")
    assert store.read(KEY, None).head == head._replace(title="Mine \U0001f422")
    store.append(KEY, head.version, head._replace(version="x", turns=2, title="Stale"), "t2", b"two")
    assert [one.title for one in store.page("ann", "", 9)] == ["Mine \U0001f422"]
    store.add(old := Key("ann", "old"), age=200)
    assert not store.rename(old, "Expired")


def test_tenants_and_pages(place):
    store = place.open()
    for key in [Key("a", "b:c"), Key("a:b", "c"), *(Key("a", name) for name in "zyx")]:
        store.add(key)
    store.add(Key("a", "w"), age=200)
    assert [head.id for head in store.page("a", "", 3)] == ["b:c", "x", "y"]
    assert [head.id for head in store.page("a", "y", 3)] == ["z"]
    assert not store.delete(Key("b", "x"))


def test_idle_conversations_expire_and_are_counted(place):
    store = place.open()
    store.add(KEY, age=200)
    assert store.read(KEY, None).turns == []
    store.add(KEY, b"anew")
    store.add(Key("ann", "old"), age=200)
    assert store.read(KEY, None).turns == [b"anew"]
    assert store.sweep() == Totals(live=1, expired=2, size_bytes=4)


def test_the_cap_refuses_new_turns_and_drops_no_old_one(place):
    store = place.open()
    store.add(KEY, bytes(700_000))
    assert reason_of(store.add, Key("ann", "more"), bytes(700_000)) is Reason.STORE_FULL
    assert store.sweep() == Totals(1, 0, 700_000)
    store.delete(KEY)
    store.add(Key("ann", "more"), bytes(700_000))


def test_with_no_room_nothing_is_half_written(place):
    store = place.open()
    store.add(KEY)
    if place.valkey:
        place.valkey.client.config_set("maxmemory", 1)
    else:  # SQLite fails as it does on a full disk
        store.stop_growing()
    assert reason_of(store.add, KEY, bytes(500_000)) is Reason.STORE_FULL
    assert (store.read(KEY, None).head.turns, store.read(KEY, None).turns) == (1, [b"turn"])
    assert store.delete(KEY)


def test_a_later_format_is_refused_and_left_alone(place):
    place.open().add(KEY)
    if place.valkey:
        place.valkey.client.hset("vinotap:totals", "format", 2)
    else:
        with closing(sqlite3.connect(place.file)) as db:
            db.execute("PRAGMA user_version = 2")
    with pytest.raises(RequestError, match="format 2, from a later release"):
        place.open().delete(KEY)


def test_format_1_opens_whole(place):
    """The files beside this one were written by the first release, and must never change."""
    if place.valkey:
        for command in json.loads(Path(__file__).with_name("format1.valkey.json").read_text()):
            place.valkey.client.execute_command(*command)
    else:
        place.file.parent.mkdir()
        with closing(sqlite3.connect(place.file)) as db:
            db.executescript(Path(__file__).with_name("format1.sql").read_text())
    store = place.open(conversation_ttl=1e10)
    known = store.read(Key("ann", "trip"), None)
    assert list(map(records.read_turn, known.turns)) == [FORMAT_1_TURN]
    assert [records.write_turn(FORMAT_1_TURN)] == list(known.turns)  # else a repeated turn would not be recognised
    assert records.read_messages(known.head.system) == FORMAT_1_TURN.messages[:1]
    store.add(Key("ann", "trip"))
    assert [(head.id, head.turns) for head in store.page("ann", "", 9)] == [("trip", 2)]


FORMAT_1_TURN = records.Turn(
    "first",
    "f" * 64,
    [
        Message("system", ("Be brief.",)),
        Message("user", (Picture(b"\x89PNG", "low", "the history"), "O\u00f9?"), "Ann"),
    ],
    Message("assistant", ("Here.",), tool_calls=(ToolCall("c1", "map", "{}"),), reasoning="Hm."),
    "tool_calls",
    {"prompt_tokens": 9, "cached_tokens": 0, "completion_tokens": 4, "reasoning_tokens": 1},
    number=1,
    dropped_turns=0,
)
