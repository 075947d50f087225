"""Conversations and responses in Redis or Valkey, which many machines can share. The logic is in the Lua files."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from redis import asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, RedisError

from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import store
from vinotap_service.conversations.records import FORMAT
from vinotap_service.conversations.store import Head, Key, Response, Snapshot, Totals
from vinotap_service.errors import StartupError, gist
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 4
_PATIENCE: dict[str, Any] = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": 2}
_DOUBT_SECONDS = 45  # how long an unanswered write is asked about; its receipt in store.lua must last longer
_RESEND_SECONDS = 0.25


class RedisStore:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self._options = options
        try:  # one retry replaces a connection that a restart of the server has closed
            self._client = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **_PATIENCE)
        except ValueError:
            raise StartupError("--store must be a URL such as redis://host:6379/0.") from None
        sources = (Path(__file__).with_name(name).read_text() for name in ("responses.lua", "store.lua"))
        self._script = self._client.register_script("".join(sources))
        self._inspected = False

    async def read(self, key: Key, turn_id: str | None) -> Snapshot:
        size, *found = await self._call("read", key, *filter(None, [turn_id]))
        return Snapshot(_head(found[0]), size, *found[1:]) if found else Snapshot(Head(key.id), size)

    async def append(self, key: Key, expected_version: str, head: Head, turn_id: str, turn: bytes) -> None:
        limit = self._options.store_mb
        outcome = await self._write("append", key, limit * MIB, expected_version, turn_id, turn, *head)
        if outcome != b"ok":
            raise store.conflict() if outcome == b"conflict" else store.full(limit)

    async def rename(self, key: Key, title: str) -> bool:
        return bool(await self._write("rename", key, title))

    async def delete(self, key: Key) -> bool:
        return bool(await self._write("delete", key))

    async def page(self, tenant: str, after: str, limit: int) -> list[Head]:
        return list(map(_head, await self._call("page", Key(tenant, after), limit)))

    async def put_response(self, tenant: str, response: Response) -> None:
        limit, key = self._options.store_mb, Key(tenant, response.id)
        outcome = await self._write("put_response", key, limit * MIB, time.time(), response.size, *response)
        if outcome != b"ok":
            raise store.id_taken() if outcome == b"taken" else store.full(limit)

    async def read_response(self, key: Key) -> Response | None:
        return _response(found) if (found := await self._call("read_response", key)) else None

    async def read_chain(self, key: Key) -> list[Response]:
        return list(map(_response, reversed(await self._call("read_chain", key))))

    async def delete_response(self, key: Key) -> bool:
        return bool(await self._write("delete_response", key))

    async def sweep(self) -> Totals:
        while not (totals := await self._call("sweep", Key("", ""))):
            pass
        await self._warn_unless_durable()
        return Totals(*totals)

    async def _warn_unless_durable(self) -> None:
        if not self._inspected:
            self._inspected = True
            with suppress(RedisError):  # hosted servers keep their settings to themselves
                wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
                for name, value in wanted.items():
                    if (await self._client.config_get(name)).get(name, value) != value:
                        log.warning("The store can lose acknowledged turns unless it is set to `%s %s`", name, value)

    async def _call(self, command: str, key: Key, *arguments: Any) -> Any:
        with _as_request_errors():
            return await self._run(command, key, arguments)

    async def _write(self, command: str, key: Key, *arguments: Any) -> Any:
        """A paused server runs a command when it wakes, long after we have stopped waiting for the answer.

        So a write has a deadline, on the server's own clock, after which it does nothing. And it leaves a receipt, so
        that sending it again tells what became of it.
        """
        with _as_request_errors():
            seconds, microseconds = await self._client.time()
            receipt = uuid.uuid4().hex, seconds + microseconds / 1e6 + _TIMEOUT_SECONDS
            give_up_at, in_doubt = time.monotonic() + _DOUBT_SECONDS, False
            while True:
                try:
                    result = await self._run(command, key, arguments, receipt)
                    break
                except RedisError as error:
                    in_doubt = in_doubt or isinstance(error, redis.ConnectionError | redis.TimeoutError)
                    if not in_doubt or isinstance(error, OutOfMemoryError):  # then there was no receipt
                        raise
                    if time.monotonic() > give_up_at:
                        raise store.InDoubtError(f"{gist(error)} (--store)") from error
                await asyncio.sleep(_RESEND_SECONDS)
        if result == b"late":
            raise store.unavailable(f"it did not take the change within {_TIMEOUT_SECONDS} s (--store)")
        return result

    async def _run(
        self, command: str, key: Key, arguments: tuple[Any, ...], receipt: tuple[str, float] = ("", 0)
    ) -> Any:
        cutoff = time.time() - self._options.conversation_ttl
        found, result = await self._script(args=[command, FORMAT, cutoff, *key, *receipt, *arguments])
        store.require_format(int(found))
        return result


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        is_full = isinstance(error, OutOfMemoryError) or "No space left" in str(error)
        raise (store.out_of_room if is_full else store.unavailable)(f"{gist(error)} (--store)") from error


def _response(fields: list[bytes]) -> Response:
    return Response(fields[0].decode(), fields[1].decode(), *fields[2:])


def _head(fields: list[bytes]) -> Head:
    name, version, turns, dropped, system, title, active_at = fields
    return Head(name.decode(), version.decode(), int(turns), int(dropped), system, title.decode(), float(active_at))
