"""What a conversation store must do. Each method is atomic, and fails with a RequestError.

A write that fails has changed nothing and never will, unless the error is an InDoubtError.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from vinotap_service.conversations.records import FORMAT
from vinotap_service.errors import Reason, RequestError, invalid


class Key(NamedTuple):
    tenant: str
    id: str


class Head(NamedTuple):
    """A conversation without its turns."""

    id: str
    version: str = ""  # random at each write, so that one deleted and begun anew never passes for the old one
    turns: int = 0
    dropped_turns: int = 0  # the oldest ones, which have left the prompt
    system: bytes = b"[]"
    title: str = ""
    active_at: float = 0


@dataclass(frozen=True, slots=True)
class Snapshot:
    head: Head
    store_bytes: int
    turns: list[bytes] = field(default_factory=list)
    repeated: bytes | None = None
    disk_room: float = math.inf  # a turn of more bytes is refused before its reply is made


@dataclass(frozen=True, slots=True)
class Totals:
    live: int
    expired: int
    size_bytes: int


class Response(NamedTuple):
    """Mirrors StoredResponse in response.proto."""

    id: str
    previous_response_id: str = ""
    input: bytes = b""
    output: bytes = b""
    details: bytes = b""

    @property
    def size(self) -> int:
        return sum(map(len, self))


class Store(Protocol):
    """Responses get the room that conversations leave. They are evicted, a chain at a time, to keep within it."""

    async def read(self, key: Key, turn_id: str | None) -> Snapshot:
        """For a new turn, the turns still in the prompt and any with its id. For None, all turns."""

    async def append(self, key: Key, expected_version: str, head: Head, turn_id: str, turn: bytes) -> None:
        """Returns once the turn is durable. It replaces any turns from number `head.turns` on.

        A title that is stored already stays, since it may have been changed while the reply was made.
        """

    async def rename(self, key: Key, title: str) -> bool: ...

    async def delete(self, key: Key) -> bool: ...

    async def page(self, tenant: str, after: str, limit: int) -> list[Head]: ...

    async def put_response(self, tenant: str, response: Response) -> None:
        """Returns once the response is durable. Its whole chain is then as young as it is."""

    async def read_response(self, key: Key) -> Response | None: ...

    async def read_chain(self, key: Key) -> list[Response]:
        """The response and those before it, without details and oldest first, as far back as none is missing."""

    async def delete_response(self, key: Key) -> bool: ...

    async def sweep(self) -> Totals:
        """Removes what has expired. The other methods only pass over it."""


class InDoubtError(RequestError):
    """The store was sent a write, and has not answered since."""

    def __init__(self, why: object, advice: str = "It is safe to send the request again.") -> None:
        message = f"The conversation store stopped answering, and may have made this change: {why}. {advice}"
        super().__init__(Reason.STORE_UNAVAILABLE, message)
        self.why = why


def conflict() -> RequestError:
    message = "The conversation changed while this reply was made, so the turn was not stored. Send it again."
    return RequestError(Reason.CONFLICT, message, "conversation_id")


def not_found() -> RequestError:
    message = "There is no such conversation. It may have expired or been deleted."
    return RequestError(Reason.NOT_FOUND, message, "conversation_id")


def id_taken() -> RequestError:
    return invalid("response.id", "is that of another stored response")


def full(limit_mb: int) -> RequestError:
    message = (
        f"The conversation store is at its limit of {limit_mb} MiB (--store-mb). Delete conversations, or raise it."
    )
    return RequestError(Reason.STORE_FULL, message)


def out_of_room(why: object) -> RequestError:
    return RequestError(Reason.STORE_FULL, f"The conversation store has no room left: {why}.")


def disk_full() -> RequestError:
    return out_of_room("its disk is full (--data-dir). Free some space, or delete conversations or responses")


def unavailable(why: object) -> RequestError:
    return RequestError(Reason.STORE_UNAVAILABLE, f"The conversation store cannot be used: {why}.")


def require_format(found: int) -> None:
    if found != FORMAT:
        raise unavailable(f"it has format {found}, from a later release, and this one reads format {FORMAT}")
