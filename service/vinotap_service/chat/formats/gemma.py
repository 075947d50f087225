"""Gemma 4's format for tool calls."""

import json
import re

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Call, read_json, require_object

_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
_NOT_JSON = re.compile(
    r"""<\|"\|>(?P<string>.*?)<\|"\|>
      | "(?:[^"\\]|\\.)*"
      | (?<=[{,])\s*(?P<key>[^\s"<{}\[\],:][^"<{}\[\],:]*)(?=:)
      | \b(?P<none>None)\b""",
    re.DOTALL | re.VERBOSE,
)


class GemmaFormat(BlockFormat):
    """`<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`: bare keys, and strings with no escapes."""

    opening, closing = "<|tool_call>", "<tool_call|>"
    quotes = ('<|"|>',)
    handover = "<|tool_response>"

    def recognises(self, clues: Clues) -> bool:
        return self.opening in clues.source

    def around_json(self, name: str) -> tuple[str, str]:
        return f"call:{name}", ""

    def read(self, body: str) -> list[Call]:
        if not (call := _CALL.fullmatch(body)):
            raise ValueError("a call begins with call:name{")
        return [(call[1], require_object(read_json(_NOT_JSON.sub(_as_json, call[2]))))]


def _as_json(match: re.Match[str]) -> str:
    if match["key"]:
        return json.dumps(match["key"].strip())
    if match["string"] is not None:
        return json.dumps(match["string"])
    return "null" if match["none"] else match[0]
