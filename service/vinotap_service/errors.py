"""The errors that callers and operators see."""

import asyncio
import enum
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Reason(enum.Enum):
    """Mirrors ErrorReason in error.proto."""

    INVALID_VALUE = enum.auto()
    UNSUPPORTED = enum.auto()
    CONTEXT_LENGTH_EXCEEDED = enum.auto()
    LIMIT_EXCEEDED = enum.auto()
    INVALID_IMAGE = enum.auto()
    IMAGE_FETCH_FAILED = enum.auto()
    TEMPLATE_REFUSED = enum.auto()
    OVERLOADED = enum.auto()
    MODEL_LOADING = enum.auto()
    SHUTTING_DOWN = enum.auto()
    NO_PROGRESS = enum.auto()
    INTERNAL = enum.auto()
    NOT_FOUND = enum.auto()
    CONFLICT = enum.auto()
    STORE_FULL = enum.auto()
    STORE_UNAVAILABLE = enum.auto()
    DEADLINE_UNREACHABLE = enum.auto()
    INVALID_API_KEY = enum.auto()
    MODEL_NOT_FOUND = enum.auto()
    MODEL_FAILED = enum.auto()
    PERMISSION_DENIED = enum.auto()
    INVALID_DOCUMENT = enum.auto()
    INVALID_AUDIO = enum.auto()
    RATE_LIMITED = enum.auto()


class RequestError(Exception):
    """Ends one request. The message goes to the caller."""

    def __init__(self, reason: Reason, message: str, field: str | None = None, retry_seconds: int = 0) -> None:
        super().__init__(message)
        self.reason = reason
        self.field = field
        self.retry_seconds = retry_seconds  # 0: what is usual for the reason

    def __reduce__(self) -> tuple[object, ...]:
        return RequestError, (self.reason, str(self), self.field, self.retry_seconds)


class StartupError(Exception):
    """Ends the process, or the loading of a model. Its one line tells the operator what to do."""


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(Reason.INVALID_VALUE, f"{field} {problem}.", field)


def shutting_down() -> RequestError:
    return RequestError(Reason.SHUTTING_DOWN, "The service is shutting down.")


def require_range(field: str, value: float, low: float, high: float) -> None:
    if problem := range_problem(value, low, high):
        raise invalid(field, f"{problem}, not {value}")


def range_problem(value: float, low: float, high: float) -> str:
    """Empty if the value is within the range, which NaN and infinity never are."""
    if low <= value <= high and value != math.inf:
        return ""
    return f"must be at least {low}" if high == math.inf else f"must be from {low} to {high}"


def over_limit(field: str, what: str, limit: float, flag: str) -> RequestError:
    return RequestError(Reason.LIMIT_EXCEEDED, f"{field} has {what}, and the limit is {limit:g} ({flag}).", field)


@asynccontextmanager
async def making_progress(seconds: float) -> AsyncIterator[None]:
    """Bounds a wait on behalf of a request."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"The request made no progress for {seconds:g} s (--progress-timeout)."
        raise RequestError(Reason.NO_PROGRESS, message) from None


def gist(error: BaseException) -> str:
    """The line of a library's error that says most. OpenVINO puts a trail of source files before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception from ")]
    return " ".join(lines[:2])[:300].rstrip(".") if lines else type(error).__name__
