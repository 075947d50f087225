"""Mistral's two formats for tool calls."""

import json
import re
from collections.abc import Sequence
from typing import Any

from vinotap_service.chat.formats.base import Clues, Rewrite
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.json_calls import read_arguments
from vinotap_service.chat.formats.lark import json_rule, literal
from vinotap_service.chat.formats.scanner import Reading, Scanner

_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"


class MistralListFormat(BlockFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}]`, up to Mistral Small 3.1."""

    opening = "[TOOL_CALLS]"
    padding = ("[", "]")
    separator = ", "

    def recognises(self, clues: Clues) -> bool:
        return bool(re.search(r"\[TOOL_CALLS\] ?\[", clues.sample))


class MistralFormat(BlockFormat):
    """`[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}`. The latest models leave the id out."""

    opening = "[TOOL_CALLS]"
    inner_tags = (_ID, _ARGUMENTS)

    def recognises(self, clues: Clues) -> bool:
        return f"{self.opening}lookup" in clues.sample

    def read_block(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        name = yield from scan.take_name()
        if (yield from scan.take(_ID)):
            yield from scan.take_until(_ARGUMENTS, "{")
        yield from scan.take(_ARGUMENTS)
        yield from read_arguments(scan, name)

    def write_call(self, name: str, arguments: dict[str, Any], escape: Rewrite) -> str:
        return escape(name) + _ARGUMENTS + escape(json.dumps(arguments, ensure_ascii=False))

    def call_rule(self, tool: Tool, schema: dict[str, Any], tag: Rewrite) -> str:
        head = f"{literal(tool.name)} ({tag(_ID)} /[a-zA-Z0-9]{{9}}/)? {tag(_ARGUMENTS)}"
        return f"{head} {json_rule(schema, exact=tool.strict)}"
