"""The shared part of the formats that put calls in a block, after an opening tag."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from vinotap_service.chat.formats import json_calls
from vinotap_service.chat.formats.base import ChatFormat, Rewrite, Schemas
from vinotap_service.chat.formats.calls import Call, Tool
from vinotap_service.chat.formats.lark import json_rule, literal
from vinotap_service.chat.formats.scanner import BLANKS, NoCallError, Reading, Scanner

ANY_TEXT = r"TEXT: /(.|\n)*/"


class BlockFormat(ChatFormat):
    """A block holds `{"name": ..., "arguments": {...}}`, unless a format overrides `read_block` and `around_json`."""

    opening: ClassVar[str]
    closing: ClassVar[str] = ""
    inner_tags: ClassVar[tuple[str, ...]] = ()  # control tokens inside a block
    padding = ("", "")  # inside the tags, around the calls
    separator = ""  # between the calls of one block; empty if each call has its own block
    between_blocks = ""

    def __init_subclass__(cls) -> None:
        cls.call_start = vars(cls).get("call_start", cls.opening)

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.inner_tags)))

    def openings(self, answering: bool) -> tuple[str, ...]:
        return (self.opening,)

    def read(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        yield from scan.take(self.opening)
        start = scan.settled = scan.at
        try:
            yield from self.read_block(scan, tools)
        except NoCallError:
            if scan.calling:  # the reply ended in the middle of it
                return
        scan.back_out(self.opening)
        if scan.at == scan.settled > start:
            yield from scan.take_run(BLANKS + ",;]}")
        # The rest of the block comes out as text, so that nothing is lost.
        while not (yield from scan.take(self.closing)):
            if (yield from scan.take(*self.inner_tags)):
                scan.give(" ")
            elif character := (yield from scan.take_unless(self.opening)):
                scan.give(character)
            else:
                return

    def read_block(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        """Gives the calls after the opening tag. Raises NoCallError at anything else."""
        return json_calls.read_calls(scan, self.closing)

    def around_json(self, name: str) -> tuple[str, str]:
        """The text before and after a call's arguments, when those are written as JSON."""
        return f'{{"name": {json.dumps(name)}, "arguments": ', "}"

    def write_call(self, name: str, arguments: dict[str, Any], escape: Rewrite) -> str:
        return escape(json.dumps(arguments, ensure_ascii=False).join(self.around_json(name)))

    def write(self, calls: list[Call], escape: Rewrite) -> str:
        written = [self.write_call(name, arguments, escape) for name, arguments in calls]
        bodies = [self.separator.join(written)] if self.separator else written
        return self.between_blocks.join(self.opening + body.join(self.padding) + self.closing for body in bodies)

    def call_rule(self, tool: Tool, schema: dict[str, Any], tag: Rewrite) -> str:
        """One call of the tool, in Lark."""
        return f" {json_rule(schema, exact=tool.strict)} ".join(map(literal, self.around_json(tool.name)))

    def grammar(self, schemas: Schemas, several: bool, free_text: bool, tag: Rewrite) -> str:
        opening, (left, right) = tag(self.opening), map(literal, self.padding)
        in_block = f" ({literal(self.separator)} call)*" if several and self.separator else ""
        blocks = f" ({literal(self.between_blocks)} {opening} block)*" if several and not in_block else ""
        if not free_text:
            rules = [f"calls: {opening} block{blocks}"]
        elif opening.startswith('"'):  # plain text, which TEXT would match too
            rules = [f"calls: TEXT | lead block{blocks}", f"lead[lazy]: TEXT {opening}", ANY_TEXT]
        else:
            rules = [f"calls: TEXT ({opening} block{blocks})?", ANY_TEXT]
        rules.append(f"block: {left} call{in_block} {right} {tag(self.closing) if self.closing else ''}")
        return "\n".join([*rules, self.any_call(schemas, tag)])

    def any_call(self, schemas: Schemas, tag: Rewrite) -> str:
        """The rule `call`."""
        return "call: " + " | ".join(self.call_rule(tool, schema, tag) for tool, schema in schemas)
