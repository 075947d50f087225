"""SmolLM2's format. The 1.7B model was trained on it, though its template shows neither tools nor calls."""

import json
from typing import Any, ClassVar

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.generic import AFTER_RESULT


class SmolLm2Format(BlockFormat):
    opening, closing = "<tool_call>", "</tool_call>"
    padding = ("[", "]")
    separator = ", "
    # Without the first sentences, or with a reminder after the question, it answers even "Hello!" with a call.
    tool_prompt = """You are a helpful assistant. Chat with the user in plain words. You can also use these tools:
<tools>{tools}</tools>

Only when a question needs a tool, call it like this:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
    reminders: ClassVar = {"tool": AFTER_RESULT}

    def recognises(self, clues: Clues) -> bool:
        # The smaller models have the same template, but never learnt this. They do better with the generic prompt.
        return "named SmolLM" in clues.sample and clues.parameters > 1e9

    def list_tools(self, tools: list[dict[str, Any]]) -> str:
        return json.dumps(tools, ensure_ascii=False)
