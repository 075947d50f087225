"""The errors that callers and operators see."""

import enum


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


class RequestError(Exception):
    """Ends one request. The message goes to the caller."""

    def __init__(self, reason: Reason, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.field = field


class StartupError(Exception):
    """Ends the process. The message is one line that tells the operator what to do."""


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(Reason.INVALID_VALUE, f"{field} {problem}.", field)


def over_limit(field: str, what: str, limit: float, flag: str) -> RequestError:
    return RequestError(Reason.LIMIT_EXCEEDED, f"{field} has {what}, and the limit is {limit:g} ({flag}).", field)


def gist(error: BaseException) -> str:
    """The line of a library's error that says most. OpenVINO puts a trail of source files before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception from ")]
    return " ".join(lines[:2])[:300].rstrip(".") if lines else type(error).__name__
