"""The format of Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat


class HermesFormat(BlockFormat):
    opening, closing = "<tool_call>", "</tool_call>"
    prompt_tags = ("<tool_response>", "</tool_response>")
    padding = ("\n", "\n")
    between_blocks = "\n"
    preamble = "{}\n"

    def recognises(self, clues: Clues) -> bool:
        # Other families put XML between the same tags.
        return self.opening in clues.sample and not any(tag in clues.sample for tag in ("<function=", "<arg_key>"))
