"""Enforces `uniqueItems`, which no grammar can, by following a JSON answer token by token."""

import copy
import json
import re
import time
from typing import Any, NamedTuple, Self

from llguidance import LLMatcher

_NOTE = "// unique items: "
_BLANKS = b" \t\r\n"
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_ALPHABET = bytes(dict.fromkeys([*b'x1",]}', *range(0x20, 0xF5)]))  # the likeliest to be allowed come first
_LONGEST_REST = 1024


class _Open(NamedTuple):
    """An array or object that has begun."""

    places: tuple[int, ...]  # where in the schema it may be
    is_array: bool
    unique: bool
    start: int | None  # of its current item, name or value in the text; None between them
    name: str | None = None  # of the current property, once that is complete
    values: frozenset[str] = frozenset()  # its items so far, spelled in one way
    texts: tuple[bytes, ...] = ()  # the same, as they were written


def note(places: list[dict[str, Any]], opening: str) -> str:
    """A comment for the end of a grammar, which carries the places to the worker. `opening` precedes the JSON.

    The first place is the whole answer. Each gives the numbers of the places of its `items`, of its `properties` by
    name, and of `others` than those. `unique` lists the types there whose items must differ: those of an "object"
    are its names, which `minProperties` counts.
    """
    return f"\n{_NOTE}{json.dumps([places, opening])}" if places else ""


class UniqueItems:
    """Immutable, so that sequences can share it."""

    def __init__(self, places: list[dict[str, Any]], opening: str, token_bytes: list[bytes]) -> None:
        self._places = places
        self._opening = opening.encode()  # what is left of it
        self._token_bytes = token_bytes
        self._byte_tokens = {text[0]: token for token, text in enumerate(token_bytes) if len(text) == 1}
        self._text = b""  # without the blanks between values
        self._open: tuple[_Open, ...] = ()
        self._in_string = self._escaped = self._in_word = self._ended = self._repeated = False

    @classmethod
    def noted_in(cls, grammar: str, token_bytes: list[bytes]) -> Self | None:
        last = grammar.rpartition("\n")[2]
        if not last.startswith(_NOTE):
            return None
        places, opening = json.loads(last.removeprefix(_NOTE))
        return cls(places, opening, token_bytes)

    def after(self, token: int) -> Self:
        following = copy.copy(self)
        for byte in self._token_bytes[token]:
            if following._opening[:1] == bytes([byte]):
                following._opening = following._opening[1:]
            elif not following._ended:
                following._read(byte)
        return following

    def forbids(self, token: int, matcher: LLMatcher, give_up_at: float) -> bool:
        """Whether the token repeats an item, or leaves no way on but to repeat one. `give_up_at` is a thread_time()."""
        state = self.after(token)
        arrays = (one for one in state._open if one.texts)
        return state._repeated or not all(state._can_differ(one, token, matcher, give_up_at) for one in arrays)

    def _can_differ(self, array: _Open, token: int, matcher: LLMatcher, give_up_at: float) -> bool:
        """Whether the grammar allows a byte that leads away from all earlier items. True also if that takes too long
        to find out: a repeated item is still caught at its end."""
        if array.start is None or array.name is not None:
            return True
        begun = self._text[array.start :]
        taken: dict[bytes, set[int]] = {}  # for each way to go on, the next bytes of the earlier items
        for rest in (text[len(begun) :] for text in array.texts if text.startswith(begun)):
            if len(rest) > _LONGEST_REST or time.thread_time() > give_up_at:
                return True
            for length in range(len(rest) + 1):
                taken.setdefault(rest[:length], set()).update(rest[length : length + 1])
        for byte in _ALPHABET if taken else ():
            for way, usual in taken.items():
                if time.thread_time() > give_up_at:
                    return True
                if byte in usual or not _sets_apart(begun + way, byte, array.texts):
                    continue
                tokens = [token, *(self._byte_tokens.get(one, -1) for one in (*way, byte))]
                if -1 not in tokens and matcher.validate_tokens(tokens) == len(tokens):
                    return True
        return not taken

    def _read(self, byte: int) -> None:
        if self._in_string:
            self._text += bytes([byte])
            if byte == ord('"') and not self._escaped:
                self._in_string = False
                self._end_value()
            self._escaped = byte == ord("\\") and not self._escaped
            return
        if self._in_word and byte in b",]}" + _BLANKS:
            self._in_word = False
            self._end_value()
        if byte in _BLANKS:
            return
        self._text += bytes([byte])
        if byte in b"[{":
            self._begin(is_array=byte == ord("["))
        elif not self._open:  # the answer is a scalar, or a call of a tool
            self._ended = True
        elif byte in b"]}":
            self._open = self._open[:-1]
            self._end_value()
        elif byte in b",:":
            self._change(start=len(self._text), name=self._open[-1].name if byte == ord(":") else None)
        else:
            self._in_string, self._in_word = byte == ord('"'), byte != ord('"')

    def _begin(self, is_array: bool) -> None:
        places = {0}
        if self._open:
            outer, places = self._open[-1], set()
            for place in (self._places[number] for number in outer.places):
                places.update(
                    place["items"] if outer.is_array else place["properties"].get(outer.name, place["others"])
                )
        unique = any(("array" if is_array else "object") in self._places[number]["unique"] for number in places)
        self._open += (_Open((*places,), is_array, unique, len(self._text)),)

    def _end_value(self) -> None:
        if not self._open:
            self._ended = True
            return
        outer = self._open[-1]
        text = self._text[outer.start :]
        if outer.unique and outer.name is None:
            value = json.dumps(_parse(text), sort_keys=True)
            self._repeated |= value in outer.values
            self._change(values=outer.values | {value}, texts=(*outer.texts, text), start=None)
        if not outer.is_array and outer.name is None:
            self._change(name=str(_parse(text)))

    def _change(self, **changes: Any) -> None:
        self._open = (*self._open[:-1], self._open[-1]._replace(**changes))


def _sets_apart(item: bytes, byte: int, earlier: tuple[bytes, ...]) -> bool:
    """Whether a byte makes the beginning of an item differ, as a blank outside of a string does not."""
    if item in earlier:
        return item[-1:].isdigit() and byte in b"0123456789."
    return byte not in _BLANKS or b'"' in _STRING.sub(b"", item)


def _parse(text: bytes) -> Any:
    """All numbers become floats, since 1 and 1.0 are the same item, as are 0 and -0."""
    try:
        return json.loads(text, parse_int=_number, parse_float=_number)
    except (ValueError, RecursionError):  # a call of a tool may only look like JSON
        return text.hex()


def _number(text: str) -> float:
    return float(text) + 0.0
