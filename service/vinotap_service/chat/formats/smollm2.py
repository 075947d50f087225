"""SmolLM2's format. The 1.7B model was trained on it, though its template shows neither tools nor calls."""

import json
from typing import Any, ClassVar

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat


class SmolLm2Format(BlockFormat):
    opening, closing = "<tool_call>", "</tool_call>"
    padding = ("[", "]")
    separator = ", "
    tool_prompt = """You have these tools:
<tools>{tools}</tools>

To call tools, reply in exactly this form, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
    reminders: ClassVar = {"tool": "Use this result to answer my question in plain text."}

    def recognises(self, clues: Clues) -> bool:
        return "named SmolLM" in clues.sample

    def list_tools(self, tools: list[dict[str, Any]]) -> str:
        return json.dumps(tools, ensure_ascii=False)
