"""A choice of pages, such as "1-3,7,10-"."""

import re
import sys
from collections.abc import Iterable
from itertools import groupby

from vinotap_service.errors import invalid

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\u2013])\s*([0-9]{1,9})?\s*)?")
_LONGEST = 1000


def read_ranges(pages: str, field: str) -> list[tuple[int, int]]:
    """The first and last page of each range."""
    if len(pages) > _LONGEST:
        raise invalid(f"{field}.pages", f"is longer than {_LONGEST} characters")
    ranges = []
    for piece in (pages.strip() or "1-").split(","):
        match = _RANGE.fullmatch(piece)
        first, last = (int(match[1]), int(match[3] or (sys.maxsize if match[2] else match[1]))) if match else (0, 0)
        if not 1 <= first <= last:
            raise invalid(f"{field}.pages", f'must be pages counted from 1, such as "1-3,7,10-", not {piece[:40]!r}')
        ranges.append((first, last))
    return ranges


def choose(pages: str, count: int, field: str) -> list[int]:
    """The chosen numbers, in order and each once. A range may end past the last page, but not begin there."""
    chosen: list[int] = []
    for first, last in sorted(read_ranges(pages, field)):
        if first > count:
            raise invalid(f"{field}.pages", f"asks for page {first}, but the file ends with page {count}")
        chosen += range(max(first, chosen[-1] + 1 if chosen else 1), min(last, count) + 1)
    return chosen


def write_ranges(numbers: Iterable[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
