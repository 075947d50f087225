"""Harmony, the format of gpt-oss. A reply is a row of messages, each with a header that names its channel."""

import json
import re
from collections.abc import Sequence

from vinotap_service.chat.formats.base import ChatFormat, Clues, Rewrite, Schemas
from vinotap_service.chat.formats.blocks import ANY_TEXT
from vinotap_service.chat.formats.calls import Call, Tool
from vinotap_service.chat.formats.json_calls import read_arguments
from vinotap_service.chat.formats.lark import json_rule, literal
from vinotap_service.chat.formats.scanner import NoCallError, Reading, Scanner
from vinotap_service.chat.formats.thoughts import ThoughtTags

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ASSISTANT, _RECIPIENT = f"{_START}assistant", " to=functions."


class HarmonyFormat(ChatFormat):
    """A thought is in the channel `analysis`. A call is a message `to=functions.name`. The rest is the answer."""

    handover = "<|call|>"
    thought_tags = ThoughtTags((f"{_CHANNEL}analysis{_MESSAGE}",), _END, _ASSISTANT, anywhere=True, padding="")
    answer_opening = (_CHANNEL, "final", _MESSAGE)
    call_start = _ASSISTANT
    preamble = f"{_ASSISTANT}{_CHANNEL}commentary{_MESSAGE}{{}}{_END}"

    def recognises(self, clues: Clues) -> bool:
        return f"{_RECIPIENT}lookup" in clues.sample and _MESSAGE in clues.sample

    @property
    def tags(self) -> tuple[str, ...]:
        return _CHANNEL, _START, _CONSTRAIN, _MESSAGE

    def openings(self, answering: bool) -> tuple[str, ...]:
        return (_ASSISTANT, _ASSISTANT + _RECIPIENT, _CHANNEL) + (() if answering else (_RECIPIENT,))

    def read(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        if (yield from scan.take(_ASSISTANT)) and not (yield from scan.sees(_RECIPIENT)):
            return
        header = yield from scan.take_until(_MESSAGE)
        yield from scan.take(_MESSAGE)
        if tools and (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header)):
            start = scan.at
            try:
                yield from read_arguments(scan, recipient[1])
            except NoCallError:
                scan.at = scan.at if scan.calling else start

    def write(self, calls: list[Call], escape: Rewrite) -> str:
        header = f"{_CHANNEL}commentary{_RECIPIENT}{{}} {_CONSTRAIN}json{_MESSAGE}"
        written = (header.format(escape(name)) + escape(json.dumps(args, ensure_ascii=False)) for name, args in calls)
        return (_END + _ASSISTANT).join(written)

    def grammar(self, schemas: Schemas, several: bool, free_text: bool, tag: Rewrite) -> str:
        # The model makes one call at a time.
        body = f'{tag(_CONSTRAIN)} "json" {tag(_MESSAGE)}'
        options = [
            f"{tag(_CHANNEL)} {literal(f'commentary{_RECIPIENT}{tool.name} ')} {body} {json_rule(schema, tool.strict)}"
            for tool, schema in schemas
        ]
        answer = [" ".join([*map(tag, self.answer_opening), "TEXT"])] if free_text else []
        return f"calls: {' | '.join(options + answer)}\n{ANY_TEXT}"
