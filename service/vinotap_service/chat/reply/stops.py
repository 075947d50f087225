"""Finds strings in text that arrives in pieces. No result depends on how the text is split."""

from bisect import bisect
from collections.abc import Sequence

_COMPARED = 4096  # characters of a stop string. Text that nearly matches is searched again from each of its characters.


def split_at_first(text: str, marks: tuple[str, ...], last: bool) -> tuple[str, str | None, str]:
    """The text before the earliest mark, the longest mark there, and the rest.

    With no mark found, the rest is what may yet become one, unless this is the `last` of the text.
    """
    initials = {mark[0] for mark in marks}
    marks = tuple(sorted(marks))
    for start, character in enumerate(text if marks else ""):
        if character in initials:
            rest = text[start:]
            # An unfinished match hides a finished one that begins later, until it fails.
            if not last and (after := bisect(marks, rest)) < len(marks) and marks[after].startswith(rest):
                return text[:start], None, rest
            if rest.startswith(marks):
                found = max(filter(rest.startswith, marks), key=len)
                return text[:start], found, rest[len(found) :]
    return text, None, ""


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = ""  # the stop string, once one is found
        self._whole = {stop[:_COMPARED]: stop for stop in stops}
        self._stops = tuple(sorted(self._whole))
        self._held = ""

    def push(self, text: str, last: bool = False) -> str:
        """Returns the text that is now known to come before any stop string."""
        before, stop, self._held = split_at_first(self._held + text, self._stops, last)
        self.matched = self._whole[stop] if stop else ""
        return before
