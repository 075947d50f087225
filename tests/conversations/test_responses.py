"""Both stores keep the same promises about responses."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.conversations.test_stores import KEY, place, reason_of  # noqa: F401
from vinotap_service.conversations.store import Key, Response, Totals
from vinotap_service.errors import Reason


@pytest.fixture
def stores(place):  # noqa: F811
    return place


def put(store, name, previous="", size=2, tenant="ann"):
    store.put_response(tenant, Response(name, previous, bytes(size), b"out", b"details"))


def chain(store, name, tenant="ann"):
    return "".join(one.id for one in store.read_chain(Key(tenant, name)))


def stored(store, names, tenant="ann"):
    return "".join(name for name in names if store.read_response(Key(tenant, name)))


def test_chains_branch_and_belong_to_their_tenant(stores):
    store, odd = stores.open(), Response(KEY.id, "", b"\0\xff", b"", b"{}")
    for name, previous in ("a", ""), ("b", "a"), ("c", "a"), ("d", "b"):
        put(store, name, previous)
    store.put_response("ann", odd)
    assert (chain(store, "d"), chain(store, "c"), store.read_response(KEY)) == ("abd", "ac", odd)
    assert store.read_chain(Key("ann", "b"))[-1] == Response("b", "a", bytes(2), b"out")
    assert (chain(store, "d", "bob"), stored(store, "abcd", "bob")) == ("", "")
    assert not store.delete_response(Key("bob", "a"))


def test_responses_and_conversations_do_not_meet(stores):
    store = stores.open()
    put(store, "a")
    assert (store.page("ann", "", 9), store.sweep(), store.delete(Key("ann", "a"))) == ([], Totals(0, 0, 0), False)
    store.add(Key("ann", "a"))
    assert store.delete_response(Key("ann", "a"))
    assert store.read(Key("ann", "a"), None).turns == [b"turn"]


def test_a_retry_is_harmless_but_an_id_is_not_reused(stores):
    store = stores.open()
    for _ in range(2):
        put(store, "a", size=600_000)
    assert reason_of(put, store, "a") is Reason.INVALID_VALUE
    assert len(store.read_response(Key("ann", "a")).input) == 600_000


def test_a_deletion_leaves_a_visible_gap_and_no_loop(stores):
    store = stores.open()
    for name, previous in ("a", ""), ("b", "a"), ("c", "b"):
        put(store, name, previous)
    assert [store.delete_response(Key("ann", "b")) for _ in range(2)] == [True, False]
    assert [one.previous_response_id for one in store.read_chain(Key("ann", "c"))] == ["b"]
    put(store, "b", "c")
    assert chain(store, "c") == "bc"


def test_deleted_text_is_gone_from_the_store(stores):
    store = stores.open()
    store.put_response("ann", Response("a", "", b"a secret", b"a secret", b"a secret"))

    def is_held():
        if stores.valkey:
            return bool(stores.valkey.client.keys("vinotap:[rl]:*"))
        return any(b"a secret" in path.read_bytes() for path in stores.file.parent.iterdir())

    assert is_held()
    store.delete_response(Key("ann", "a"))
    assert not is_held()


def test_a_chain_lives_as_long_as_its_newest_response(stores, monkeypatch):
    store, now = stores.open(), time.time()
    for age, name, previous in (150, "a", ""), (150, "x", ""), (150, "y", "x"), (75, "b", "a"), (0, "c", "b"):
        monkeypatch.setattr(time, "time", lambda age=age: now - age)
        put(store, name, previous)
    assert (chain(store, "c"), stored(store, "xy")) == ("abc", "")
    put(store, "x")
    assert stored(store, "xy") == "x"
    monkeypatch.setattr(time, "time", lambda: now + 101)
    store.sweep()
    assert stored(stores.open(conversation_ttl=1e10), "abcxy") == ""


def test_a_full_store_evicts_the_idlest_chain_of_the_largest_tenant(stores):
    store = stores.open()
    put(store, "q", size=100_000, tenant="bob")
    for name, previous in ("a", ""), ("x", ""), ("y", "x"), ("b", "a"), ("m", ""):
        put(store, name, previous, size=200_000)
    assert (stored(store, "abxym"), stored(store, "q", "bob")) == ("abm", "q")
    assert reason_of(put, store, "c", "b", 700_000) is Reason.STORE_FULL
    assert (stored(store, "abcm"), stored(store, "q", "bob")) == ("abm", "q")
    put(store, "c", "b", 600_000)
    assert (stored(store, "abcm"), stored(store, "q", "bob")) == ("abc", "")


def test_responses_give_way_to_conversations_and_never_the_reverse(stores):
    store = stores.open()
    for name in "abc":
        put(store, name, size=300_000)
    store.add(KEY, bytes(700_000))
    assert stored(store, "abc") == "c"
    assert reason_of(put, store, "d", "", 400_000) is Reason.STORE_FULL
    assert (store.sweep(), stored(store, "abcd")) == (Totals(1, 0, 700_000), "c")


def test_with_no_room_on_the_disk_nothing_is_half_written(stores):
    store = stores.open()
    put(store, "a")
    if stores.valkey:
        stores.valkey.client.config_set("maxmemory", 1)
    else:
        store.stop_growing()
    assert reason_of(put, store, "b", "a", 500_000) is Reason.STORE_FULL
    assert stored(store, "ab") == "a"
    assert store.delete_response(Key("ann", "a"))


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_a_file_of_the_first_release_takes_responses_and_keeps_its_format(stores):
    stores.file.parent.mkdir()
    with closing(sqlite3.connect(stores.file)) as db:
        db.executescript(Path(__file__).with_name("format1.sql").read_text())
        put(store := stores.open(conversation_ttl=1e10), "a")
        assert (chain(store, "a"), [head.id for head in store.page("ann", "", 9)]) == ("a", ["trip"])
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
