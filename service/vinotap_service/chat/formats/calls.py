"""Tools, calls of them, and the Hermes format for calls, from which the other formats override what differs."""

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


class HermesCalls:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes and Qwen write it."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    inner_tags: tuple[str, ...] = ()  # control tokens that can stand between the two
    handover: str | None = None  # a control token with which the model waits for the results
    # What stands around the calls of a block, and between two calls. None: each call has a block of its own.
    padding = ("\n", "\n")
    separator: str | None = None
    between_blocks = "\n"

    def around_json(self, name: str) -> tuple[str, str]:
        """What stands before and after a call's arguments, when a grammar has them written as JSON."""
        return f'{{"name": {json.dumps(name)}, "arguments": ', "}"

    def write(self, calls: list[Call]) -> list[str]:
        """The bodies of the blocks that hold these calls."""
        return [
            json.dumps(arguments, ensure_ascii=False).join(self.around_json(name)).join(self.padding)
            for name, arguments in calls
        ]

    def read(self, body: str) -> list[Call]:
        """The calls in a block. Raises ValueError if it holds anything else."""
        value = read_json(body)
        return [_read_entry(entry) for entry in (value if isinstance(value, list) and value else [value])]


class GenericCalls(HermesCalls):
    """For a model that only a prompt has taught. It likes a newline, which must not commit it to another call."""

    between_blocks = ""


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
