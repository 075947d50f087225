"""Tools, calls of them, and the pieces into which a reply is parsed."""

import enum
import string
from dataclasses import dataclass
from typing import Any

NAME_CHARACTERS = string.ascii_letters + string.digits + "_-./:"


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


class Place(enum.Enum):
    ANSWER = enum.auto()
    THOUGHT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True, slots=True)
class Piece:
    place: Place
    text: str  # for a call, a part of its arguments as JSON
    name: str = ""  # of a call, in each of its pieces
    partial: bool = False  # the next piece continues this call's arguments
