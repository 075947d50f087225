"""SmolLM3's format: that of Hermes. Some of its templates show no tools, so a system prompt lists them."""

from typing import Any

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.hermes import HermesFormat


class SmolLm3Format(HermesFormat):
    tool_prompt = """### Tools

These functions are at hand, and you may call any number of them:

<tools>
{tools}
</tools>

Write each call as a JSON object between these tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""

    def recognises(self, clues: Clues) -> bool:
        return "\nReasoning Mode: /" in clues.sample

    def list_tools(self, tools: list[dict[str, Any]]) -> str:
        return "\n".join(str(tool["function"]) for tool in tools)  # it was trained on Python's spelling
