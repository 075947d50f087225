"""What the Valkey store says of a write is true, wherever in the write the server pauses."""

import asyncio
import time

import pytest
import redis

from tests.conversations.test_stores import KEY, Blocking
from tests.support.outages import PausingValkey
from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import redis as redis_store
from vinotap_service.conversations.store import Head, InDoubtError, Key, Response
from vinotap_service.errors import Reason, RequestError

TIMEOUT, PAUSE = 0.4, 1.1
OTHER = Key("ann", "other")
# Each write, its result, and whether it has taken effect.
WRITES = {
    "append": (
        lambda store: store.append(OTHER, "", Head(OTHER.id, "v", 1, active_at=time.time()), "t", b"new"),
        None,
        lambda store: store.read(OTHER, "t").repeated == b"new",
    ),
    "delete": (lambda store: store.delete(KEY), True, lambda store: not store.read(KEY, None).turns),
    "put_response": (
        lambda store: store.put_response("ann", Response(OTHER.id, KEY.id)),
        None,
        lambda store: bool(store.read_response(OTHER)),
    ),
    "delete_response": (lambda store: store.delete_response(KEY), True, lambda store: not store.read_response(KEY)),
}


@pytest.fixture
def valkey(tmp_path):
    with PausingValkey(tmp_path) as valkey:
        yield valkey


@pytest.fixture
def store(valkey, monkeypatch):
    monkeypatch.setattr(redis_store, "_TIMEOUT_SECONDS", TIMEOUT)
    monkeypatch.setitem(redis_store._PATIENCE, "socket_timeout", TIMEOUT)
    with asyncio.Runner() as runner:
        store = Blocking(redis_store.RedisStore(valkey.url, StoreOptions(conversation_ttl=1e6)), runner)
        store.add(KEY)
        store.put_response("ann", Response(KEY.id))
        yield store


def around_the_script(store, before=lambda: None, after=lambda: None):
    """Runs these once, around the store's next script."""
    script = store.store._script

    async def once(args):
        store.store._script = script
        before()
        result = await script(args=args)
        after()
        return result

    store.store._script = once


def failure_of(write, store):
    with pytest.raises(RequestError) as caught:
        write(store)
    assert caught.value.reason is Reason.STORE_UNAVAILABLE
    return caught.value


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_that_waits_in_a_frozen_server_fails_and_has_no_effect(store, valkey, kind):
    def freeze():
        valkey.freeze()
        asyncio.get_running_loop().call_later(PAUSE, valkey.thaw)

    write, result, has_effect = WRITES[kind]
    around_the_script(store, before=freeze)
    assert not isinstance(failure_of(write, store), InDoubtError)
    valkey.thaw()
    assert not has_effect(store)
    assert (write(store), has_effect(store)) == (result, True)


@pytest.mark.parametrize("mode", ["ALL", "WRITE"])
def test_so_does_one_that_meets_paused_clients(store, valkey, mode):
    write, _, has_effect = WRITES["append"]
    around_the_script(store, before=lambda: valkey.client.execute_command("CLIENT PAUSE", int(1000 * PAUSE), mode))
    assert not isinstance(failure_of(write, store), InDoubtError)
    assert not has_effect(store)


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_whose_answer_is_lost_succeeds_once_the_server_is_back(store, valkey, kind):
    def lose():
        valkey.kill()
        asyncio.get_running_loop().call_later(TIMEOUT, valkey.start)
        raise redis.ConnectionError

    write, result, has_effect = WRITES[kind]
    around_the_script(store, after=lose)
    assert (write(store), has_effect(store)) == (result, True)


def test_it_is_no_conflict_if_another_turn_followed_meanwhile(store, valkey):
    def follow_and_lose():
        valkey.client.hset("vinotap:c:3:ann:other", "version", "that of the next turn")
        raise redis.TimeoutError

    write, _, has_effect = WRITES["append"]
    around_the_script(store, after=follow_and_lose)
    write(store)
    assert has_effect(store)


def test_a_write_that_is_given_up_on_says_so_and_never_comes_late(store, valkey, monkeypatch):
    monkeypatch.setattr(redis_store, "_DOUBT_SECONDS", 0)
    write, _, has_effect = WRITES["append"]
    around_the_script(store, before=valkey.freeze)
    assert isinstance(failure_of(write, store), InDoubtError)
    valkey.thaw()
    valkey.client.ping()
    assert not has_effect(store)


@pytest.mark.parametrize("ahead", [-3600, 3600])
def test_the_services_clock_may_differ_from_the_servers(store, valkey, monkeypatch, ahead):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + ahead)
    test_a_write_that_waits_in_a_frozen_server_fails_and_has_no_effect(store, valkey, "append")
