"""The shared part of the formats that put calls in a block between two tags."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from vinotap_service.chat.formats.base import CallParser, ChatFormat, Rewrite
from vinotap_service.chat.formats.calls import Call, Piece, Place, Tool, UnfinishedError, read_json_calls
from vinotap_service.chat.formats.lark import json_rule, literal
from vinotap_service.chat.reply.stops import split_at_first


class BlockFormat(ChatFormat):
    """A block holds `{"name": ..., "arguments": {...}}`, unless a format overrides `read` and `around_json`."""

    opening: ClassVar[str]
    closing: ClassVar[str]
    quotes: ClassVar[tuple[str, ...]] = ()  # control tokens that stand for a quotation mark
    padding = ("", "")  # inside the tags, around the calls
    separator = ""  # between the calls of one block; empty if each call has its own block
    between_blocks = ""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.quotes

    def openings(self, answering: bool) -> tuple[str, ...]:
        return (self.opening,)

    def parser(self, tools: Sequence[Tool]) -> CallParser:
        return _BlockParser(self)

    def read(self, body: str) -> list[Call]:
        """The calls in a block. Raises ValueError if it holds anything else."""
        return read_json_calls(body)

    def around_json(self, name: str) -> tuple[str, str]:
        """The text before and after a call's arguments, when those are written as JSON."""
        return f'{{"name": {json.dumps(name)}, "arguments": ', "}"

    def bodies(self, calls: list[Call]) -> list[str]:
        written = (json.dumps(arguments, ensure_ascii=False).join(self.around_json(name)) for name, arguments in calls)
        return [call.join(self.padding) for call in written]

    def write(self, calls: list[Call], escape: Rewrite) -> str:
        return self.between_blocks.join(self.opening + escape(body) + self.closing for body in self.bodies(calls))

    def grammar(self, schemas: list[tuple[Tool, dict[str, Any]]], several: bool, free_text: bool, tag: Rewrite) -> str:
        opening, (left, right) = tag(self.opening), map(literal, self.padding)
        in_block = f" ({literal(self.separator)} call)*" if several and self.separator else ""
        blocks = f" ({literal(self.between_blocks)} {opening} block)*" if several and not in_block else ""
        if not free_text:
            rules = [f"calls: {opening} block{blocks}"]
        elif opening.startswith('"'):  # plain text, which TEXT would match too
            rules = [f"calls: TEXT | lead block{blocks}", f"lead[lazy]: TEXT {opening}", r"TEXT: /(.|\n)*/"]
        else:
            rules = [f"calls: TEXT ({opening} block{blocks})?", r"TEXT: /(.|\n)*/"]
        rules.append(f"block: {left} call{in_block} {right} {tag(self.closing)}")
        options = []
        for index, (tool, schema) in enumerate(schemas):
            options.append(f" arguments{index} ".join(map(literal, self.around_json(tool.name))))
            rules.append(f"arguments{index}: {json_rule(schema, exact=tool.strict)}")
        return "\n".join([*rules, f"call: {' | '.join(options)}"])


class _BlockParser:
    """Gives a block's calls when it ends. A block that holds no call comes out as text, so that nothing is lost."""

    def __init__(self, syntax: BlockFormat) -> None:
        self._syntax = syntax
        self._block = self._held = ""

    def push(self, text: str, last: bool) -> tuple[list[Piece], str | None]:
        before, tag, self._held = split_at_first(self._held + text, (self._syntax.closing,), last=False)
        self._block += before
        while tag or last:
            body = self._block.removeprefix(self._syntax.opening)
            try:
                pieces = [Piece.of_call(call) for call in self._syntax.read(body)]
            except (ValueError, TypeError, RecursionError) as error:
                if tag and isinstance(error, UnfinishedError):
                    before, next_tag, self._held = split_at_first(self._held, (tag,), last=False)
                    self._block, tag = self._block + tag + before, next_tag
                    continue
                for quote in self._syntax.quotes:
                    body = body.replace(quote, '"')
                pieces = [Piece(Place.ANSWER, body)] if body.strip() else []
            rest, self._block, self._held = self._held if tag else "", "", ""
            return pieces, rest
        return [], None
