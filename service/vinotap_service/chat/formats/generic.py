"""The format for a model that has none that we can read. A system prompt teaches it."""

from typing import ClassVar

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat

# Without it, a small model calls again after every result. Its wording matters: see the benchmark `tools`.
AFTER_RESULT = "Answer my question in plain words, using this result."


class GenericFormat(BlockFormat):
    opening, closing = "<tool_call>", "</tool_call>"
    padding = ("\n", "\n")
    between_blocks = ""  # not a newline: models often end with one, and the grammar would then force another call
    tool_prompt = """You can call these tools:
{tools}

To call a tool, write its name and its arguments like this, and then wait for the result:
<tool_call>
{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""
    # A small model follows only the instructions that it read last.
    reminders: ClassVar = {"user": "Reply with a <tool_call> if a tool fits.", "tool": AFTER_RESULT}

    def recognises(self, clues: Clues) -> bool:
        return True
