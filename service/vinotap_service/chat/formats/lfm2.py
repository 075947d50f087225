"""LFM2's format for tool calls."""

import json
from collections.abc import Sequence
from typing import Any

from vinotap_service.chat.formats.base import Clues, Rewrite
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.scanner import BLANKS, Reading, Scanner
from vinotap_service.chat.formats.values import ValueReader


class Lfm2Format(BlockFormat):
    """`<|tool_call_start|>[name(key="text"), other()]<|tool_call_end|>`, or a JSON list in the same place."""

    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    padding = ("[", "]")
    separator = ", "

    def recognises(self, clues: Clues) -> bool:
        # Some of LFM2's templates never render the tags that the model writes.
        return self.opening in clues.sample or clues.is_token(self.opening)

    def write_call(self, name: str, arguments: dict[str, Any], escape: Rewrite) -> str:
        keywords = (
            f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)}"
            for key, value in arguments.items()
        )
        return escape(f"{name}({', '.join(keywords)})")

    def read_block(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        yield from scan.take_run(BLANKS + "[")
        if (yield from scan.sees("{", "]")):
            yield from super().read_block(scan, tools)
            return
        while True:  # until there is no name
            name = yield from scan.take_name()
            yield from scan.expect("(")
            scan.begin_call(name)
            yield from ValueReader(scan, scan.give, self.closing, is_python=True).members(")")
            scan.end_call()
            yield from scan.take_run(BLANKS + ",")
