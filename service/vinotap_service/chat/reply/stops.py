"""Finds strings in text that arrives in pieces. No result depends on how the text is split."""

from collections.abc import Sequence


def split_at_first(text: str, marks: tuple[str, ...], last: bool) -> tuple[str, str | None, str]:
    """The text before the earliest mark, the longest mark there, and the rest.

    With no mark found, the rest is what may yet become one, unless this is the `last` of the text.
    """
    initials = {mark[0] for mark in marks}
    for start, character in enumerate(text if marks else ""):
        if character in initials:
            rest = text[start:]
            # An unfinished match hides a finished one that begins later, until it fails.
            if not last and any(len(mark) > len(rest) and mark.startswith(rest) for mark in marks):
                return text[:start], None, rest
            if found := max((mark for mark in marks if rest.startswith(mark)), key=len, default=None):
                return text[:start], found, rest[len(found) :]
    return text, None, ""


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = ""  # the stop string, once one is found
        self._stops = tuple(stops)
        self._held = ""

    def push(self, text: str, last: bool = False) -> str:
        """Returns the text that is now known to come before any stop string."""
        before, stop, self._held = split_at_first(self._held + text, self._stops, last)
        self.matched = stop or ""
        return before
