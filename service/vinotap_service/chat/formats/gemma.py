"""Gemma 4's format for tool calls."""

from collections.abc import Sequence

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.json_calls import read_arguments
from vinotap_service.chat.formats.scanner import Reading, Scanner

_QUOTE = '<|"|>'


class GemmaFormat(BlockFormat):
    """`<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`: bare keys, and strings with no escapes."""

    opening, closing = "<|tool_call>", "<tool_call|>"
    inner_tags = (_QUOTE,)
    handover = "<|tool_response>"

    def recognises(self, clues: Clues) -> bool:
        return self.opening in clues.sample

    def around_json(self, name: str) -> tuple[str, str]:
        return f"call:{name}", ""

    def read_block(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        yield from scan.expect("call:")
        yield from read_arguments(scan, (yield from scan.take_name()), self.closing, _QUOTE)
