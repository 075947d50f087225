"""Collects the gateway's own warnings about a request, for the `vinotap` object of its reply."""

from contextvars import ContextVar

# A context variable, so that a validator deep inside a body can warn. Threads and tasks inherit the same list.
_WARNINGS: ContextVar[list[str]] = ContextVar("warnings")
_MOST = 16  # a request can repeat a hint, with other words, in each of its parts
_LONGEST = 300


def begin() -> None:
    """Starts an empty list for the request that the current task serves."""
    _WARNINGS.set([])


def warn(sentence: str) -> None:
    """Tells the caller that a hint was passed over or approximated. A repeated sentence is told once."""
    told = _WARNINGS.get([])
    if len(told) < _MOST and sentence[:_LONGEST] not in told:
        told.append(sentence[:_LONGEST])


def pass_over(name: str) -> None:
    warn(f"{name} has no effect on this server, and was passed over.")


def warnings() -> list[str]:
    return list(_WARNINGS.get([]))
