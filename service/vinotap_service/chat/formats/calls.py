"""Tools, calls of them, and the pieces into which a reply is parsed."""

import enum
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = ""  # the text of a JSON Schema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # the text of a JSON object


Call = tuple[str, dict[str, Any]]  # a name and its arguments


class UnfinishedError(ValueError):
    """The text ends inside a string, so the closing tag that followed it belongs to that string."""


class Place(enum.Enum):
    ANSWER = enum.auto()
    THOUGHT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True, slots=True)
class Piece:
    place: Place
    text: str  # for a call, its arguments as JSON
    name: str = ""  # of a call
    partial: bool = False  # the next piece continues this call's arguments

    @classmethod
    def of_call(cls, call: Call) -> "Piece":
        text = json.dumps(call[1], ensure_ascii=False, allow_nan=False)
        # An escape may have spelled half a surrogate pair, which is not valid UTF-8.
        return cls(Place.CALL, text.encode(errors="replace").decode(), call[0])


def read_json_calls(text: str) -> list[Call]:
    """One `{"name": ..., "arguments": {...}}`, or a list of them."""
    value = read_json(text)
    return [_read_entry(entry) for entry in (value if isinstance(value, list) and value else [value])]


def read_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write raw newlines in strings
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise UnfinishedError from None
        raise


def _read_entry(entry: Any) -> Call:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = entry.get("arguments", entry.get("parameters")) or {}
    return entry["name"], require_object(read_json(arguments) if isinstance(arguments, str) else arguments)


def require_object(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return arguments
