"""Charges the memory and the long work of a request to its tenant."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from vinotap.fairness import Holding, Lane
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions

Result = TypeVar("Result")

SMALL_BYTES = 64 * 1024  # a request that holds no more does not count for --max-buffered-mb
_GROWTH = 4  # from bytes on the wire to parsed values


@dataclass(frozen=True, slots=True)
class Account:
    options: GatewayOptions
    memory: Holding
    lane: Lane

    def hold(self, size: int, memory: Holding | None = None) -> None:
        """Sets the bytes that the request holds, in `memory` if it has several parts, or refuses it."""
        if not (memory or self.memory).resize(size if size > SMALL_BYTES else 0):
            raise self._overloaded()

    def hold_parsed(self, size: int) -> None:
        """Adds the memory of what the service sent in `size` bytes."""
        self.hold(self.memory.size + _GROWTH * size)

    def keep(self, size: int, parsed: int = 0) -> None:
        """As `hold`, for a finished reply. Refusing it would waste its work, so later requests are refused instead."""
        size += _GROWTH * parsed
        self.memory.overdraw(size if size > SMALL_BYTES else 0)

    def require_no_overdraft(self) -> None:
        if not self.memory.settle():
            raise self._overloaded()

    def _overloaded(self) -> ApiError:
        room = f"{self.options.max_buffered_mb} MiB for large requests and replies (--max-buffered-mb)"
        message = f"The gateway has {room}, and this caller's share of it is taken. Try again."
        return ApiError(429, "overloaded", message, retry_after=1)


ACCOUNT: ContextVar[Account] = ContextVar("account")  # of the request that the current task serves


async def offload(work: Callable[[], Result], unless: bool = False) -> Result:
    """Keeps long work off the event loop. Work that is known to be short must not wait behind it."""
    return work() if unless else await ACCOUNT.get().lane.run(work)


async def offload_if_large(work: Callable[[], Result]) -> Result:
    """For work whose time follows the memory that the request holds."""
    return await offload(work, unless=not ACCOUNT.get().memory.size)
