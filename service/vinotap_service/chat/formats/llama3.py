"""Llama 3's format: a reply that is nothing but `{"name": ..., "parameters": {...}}`."""

import json
from collections.abc import Sequence

from vinotap_service.chat.formats.base import Clues, Rewrite, Schemas
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.json_calls import read_call
from vinotap_service.chat.formats.scanner import BLANKS, NoCallError, Reading, Scanner

_ANSWER = r"ANSWER: /\s*[^{\s](.|\n)*/ & ~/\s*<\|python_tag\|>(.|\n)*/"


class Llama3Format(BlockFormat):
    """The opening tag is optional, so only the name of a tool tells a call from an answer in JSON."""

    opening, handover = "<|python_tag|>", "<|eom_id|>"
    call_start = '{"name": '
    preamble = "{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"

    def recognises(self, clues: Clues) -> bool:
        return '<|end_header_id|>\n\n{"name": "lookup", "parameters"' in clues.sample

    def openings(self, answering: bool) -> tuple[str, ...]:
        return (self.opening,) if answering else (self.opening, "{")

    def around_json(self, name: str) -> tuple[str, str]:
        return f'{{"name": {json.dumps(name)}, "parameters": ', "}"

    def read(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        yield from scan.take(self.opening)
        start = scan.settled = scan.at
        try:
            yield from read_call(scan, "", {tool.name for tool in tools}.__contains__)
            yield from scan.take_run(BLANKS + ";,")
        except NoCallError:
            if not scan.calling:
                scan.back_out(self.opening)
                if scan.at == start and (yield from scan.take("{")):
                    scan.give("{")

    def grammar(self, schemas: Schemas, several: bool, free_text: bool, tag: Rewrite) -> str:
        # The model makes one call at a time. Beside an output format, only the tag tells the two apart.
        calls = f"{tag(self.opening)}? call | ANSWER" if free_text else f"{tag(self.opening)} call"
        return f"calls: {calls}\n{_ANSWER}\n{self.any_call(schemas, tag)}"
