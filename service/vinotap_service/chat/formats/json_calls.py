"""Reads calls that are written as `{"name": ..., "arguments": {...}}`, as most formats have them."""

import json
from collections.abc import Callable

from vinotap_service.chat.formats.scanner import BLANKS, NoCallError, Reading, Scanner
from vinotap_service.chat.formats.values import ValueReader

_ARGUMENTS = "arguments", "parameters"


def read_calls(scan: Scanner, closing: str) -> Reading[None]:
    """One call or more, in a list or not. An empty list is how some models say that no tool fits."""
    yield from scan.take_run(BLANKS + "[")
    if (yield from scan.take("]")):
        scan.settled = scan.at
        return
    while True:
        yield from read_call(scan, closing)
        yield from scan.take_run(BLANKS + ",")
        if not (yield from scan.sees("{")):
            return


def read_call(scan: Scanner, closing: str, is_tool: Callable[[str], bool] = bool) -> Reading[None]:
    """The arguments are streamed if the name comes before them."""
    yield from scan.expect("{")
    entries, name, arguments = ValueReader(scan, bool, closing), "", "{}"
    while (yield from entries.has_entry("}")):
        key = yield from entries.key()
        if not name and key not in ("name", "type", "id", *_ARGUMENTS):
            raise NoCallError
        yield from scan.take_run()
        if name and key in _ARGUMENTS and (yield from scan.sees("{")):
            yield from read_arguments(scan, name, closing)
            while (yield from entries.has_entry("}")):  # such as Mistral's "id"
                yield from entries.key()
                yield from entries.value("}")
            scan.settled = scan.at
            return
        value = yield from _whole_value(scan, closing)
        if key == "name" and not (value.startswith('"') and is_tool(name := json.loads(value))):
            raise NoCallError
        if key in _ARGUMENTS:
            arguments = yield from _as_object(value)
    if not name:
        raise NoCallError
    scan.begin_call(name)
    scan.give(arguments)
    scan.end_call()


def read_arguments(scan: Scanner, name: str, closing: str = "", raw_quote: str = "") -> Reading[None]:
    """Gives a call whose name is known, and whose arguments come next, in braces."""
    yield from scan.expect("{")
    scan.begin_call(name)
    yield from ValueReader(scan, scan.give, closing, raw_quote).members()
    scan.end_call()


def _whole_value(scan: Scanner, closing: str = "") -> Reading[str]:
    parts: list[str] = []
    yield from ValueReader(scan, parts.append, closing).value("}")
    return "".join(parts)


def _as_object(value: str) -> Reading[str]:
    if value in ("null", '""', "[]"):
        return "{}"
    if value.startswith('"'):  # as OpenAI's API has them, inside a string
        value = yield from _whole_value(Scanner(json.loads(value), ended=True))
    if not value.startswith("{"):
        raise NoCallError
    return value
