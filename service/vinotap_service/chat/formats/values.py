"""Rewrites a call's arguments as JSON on one line, while the model writes them.

It reads JSON, Python's literals and Gemma's syntax, and mends the usual slips: other quotes, none, or one that is
never closed. What has been streamed cannot be taken back, so its output is always the start of valid JSON.
"""

import json
import re
import string
import sys
from collections.abc import Callable

from vinotap_service.chat.formats.calls import NAME_CHARACTERS
from vinotap_service.chat.formats.scanner import BLANKS, NoCallError, Reading, Scanner

Write = Callable[[str], object]

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = '"', "'", '"' * 3, "'" * 3
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {one: one for one in "\"'\\/"}
_PYTHON_ESCAPES = ("x", 2), ("U", 8)  # each with the number of its digits
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null", "": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_DEPTH = 200  # Python's stack has room for this
_LOOKAHEAD = 16  # characters


def escaped(text: str) -> str:
    """The inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """`closing` is the tag after the call. `raw_quote` is a format's own quotation mark, which knows no escapes."""

    def __init__(
        self, scan: Scanner, write: Write, closing: str = "", raw_quote: str = "", is_python: bool = False
    ) -> None:
        self._is_python = is_python
        self._scan, self._write, self._closing, self._raw_quote = scan, write, closing, raw_quote

    def value(self, closer: str = "", depth: int = 0) -> Reading[None]:
        """`closer` is the bracket that ends the object or list around it."""
        scan = self._scan
        yield from scan.take_run()
        if not (yield from scan.peek()):
            raise NoCallError
        if quote := (yield from scan.take(*_QUOTES, self._raw_quote)):
            self._write('"')
            yield from self._string(quote, lambda text: self._write(escaped(text)), in_object=bool(closer))
            self._write('"')
        elif depth < _MAX_DEPTH and (opener := (yield from scan.take(*_CLOSERS))):
            yield from (self.members if opener == "{" else self._items)(_CLOSERS[opener], depth + 1)
        else:
            yield from self._bare(closer)

    def members(self, closer: str = "}", depth: int = 0) -> Reading[None]:
        """An object, from after its opening bracket."""
        self._write("{")
        separator = ""
        while (yield from self.has_entry(closer)):
            self._write(f'{separator}"{escaped((yield from self.key()))}": ')
            yield from self.value(closer, depth)
            separator = ", "
        self._write("}")

    def has_entry(self, closer: str) -> Reading[bool]:
        """Moves to the next entry, or past the closing bracket. A bracket that is missing counts as written."""
        yield from self._scan.take_run(BLANKS + ",")
        if (yield from self._scan.take(closer)) or (yield from self._scan.sees(*_CLOSERS.values(), self._closing)):
            return False
        return bool((yield from self._scan.peek()))

    def key(self) -> Reading[str]:
        """Also takes the sign after it."""
        scan, parts = self._scan, list[str]()
        if quote := (yield from scan.take(*_QUOTES, self._raw_quote)):
            yield from self._string(quote, parts.append)
        else:
            parts.append((yield from scan.take_until(*":=,", *_CLOSERS.values(), self._closing)).strip())
        yield from scan.take_run()
        yield from scan.take(":", "=")
        return "".join(parts)

    def _items(self, closer: str, depth: int) -> Reading[None]:
        self._write("[")
        separator = ""
        while (yield from self.has_entry(closer)):
            self._write(separator)
            yield from self.value("", depth)
            separator = ", "
        self._write("]")

    def _bare(self, closer: str) -> Reading[None]:
        scan, start = self._scan, self._scan.at
        word = (yield from scan.take_until(",", *_CLOSERS.values(), self._closing)).strip()
        if word.lower() in _CONSTANTS or _NUMBER.fullmatch(word):
            self._write(_CONSTANTS.get(word.lower(), word))
            return
        while closer:  # in an object, a string goes on up to the next key
            yield from scan.take_until(",", closer, self._closing)
            end = scan.at
            if not (yield from scan.take(",")) or (yield from self._sees_key()):
                scan.at = end
                break
        self._write(f'"{escaped(scan.text[start : scan.at].strip())}"')

    def _sees_key(self) -> Reading[bool]:
        yield from self._scan.take_run()
        name = yield from self._scan.take_run(NAME_CHARACTERS.replace(":", ""))
        return bool((yield from self._scan.sees(*(":=" if name else (*_QUOTES, self._raw_quote)))))

    def _string(self, quote: str, add: Write, in_object: bool = False) -> Reading[None]:
        scan = self._scan
        while not (yield from self._take_quote(quote, in_object)) and not (yield from self._lacks_quote(quote)):
            if not (character := (yield from scan.take_unless())):
                raise NoCallError
            add((yield from self._escape()) if character == "\\" and quote != self._raw_quote else character)

    def _take_quote(self, quote: str, in_object: bool) -> Reading[bool]:
        """Some templates escape nothing, so a quotation mark ends a string only where a string can end."""
        scan, start = self._scan, self._scan.at
        if not (yield from scan.take(quote)) or len(quote) > 1:
            return scan.at > start
        yield from scan.take_run()
        if in_object and (yield from scan.take(",")):
            yield from scan.take_run()
            ends = (yield from self._sees_end("}])")) or (yield from self._sees_key())
        elif in_object and scan.at > start + 1 and (yield from scan.take(quote)):  # a key, with no comma before it?
            ends = bool((yield from scan.take_run(NAME_CHARACTERS)) and (yield from scan.sees(f"{quote}:")))
        else:
            ends = yield from self._sees_end(",:=}])")
        scan.at = start + ends
        return ends

    def _sees_end(self, signs: str) -> Reading[bool]:
        return not (yield from self._scan.peek()) or bool((yield from self._scan.sees(*signs, self._closing)))

    def _lacks_quote(self, quote: str) -> Reading[bool]:
        """True where only the call's brackets and its closing tag are left, so that the quote will never come."""
        scan, start = self._scan, self._scan.at
        if (yield from scan.peek()) not in _CLOSERS.values() and not (yield from scan.sees(self._closing)):
            return False
        yield from scan.take_run("}])" + BLANKS, _LOOKAHEAD)
        lacks = bool((yield from scan.take(self._closing))) or not self._closing
        if lacks and quote != self._raw_quote:  # other strings may hold the tag as text
            yield from scan.take_run()
            lacks = not (yield from scan.peek())
        scan.at = start
        return lacks

    def _escape(self) -> Reading[str]:
        """After a backslash. One that begins no escape, as in a path on Windows, stands for itself."""
        scan = self._scan
        if letter := (yield from scan.take(*_ESCAPES)):
            return _ESCAPES[letter]
        for mark, length in _PYTHON_ESCAPES if self._is_python else ():
            if character := (yield from self._code_unit(mark, length)):
                return character.encode(errors="replace").decode()
        if not (unit := (yield from self._code_unit("u"))):
            return "\\"
        if "\ud800" <= unit <= "\udbff":
            unit += yield from self._code_unit("\\u")
        return unit.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _code_unit(self, mark: str, length: int = 4) -> Reading[str]:
        scan, start = self._scan, self._scan.at
        digits = (yield from scan.take_run(string.hexdigits, length)) if (yield from scan.take(mark)) else ""
        if len(digits) == length and int(digits, 16) <= sys.maxunicode:
            return chr(int(digits, 16))
        scan.at = start
        return ""
