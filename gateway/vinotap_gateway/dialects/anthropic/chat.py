"""Turns a request's system prompt, messages and tools into their gRPC form."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from vinotap.fairness import paced
from vinotap.v1 import message_pb2 as pb
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway.core import hints
from vinotap_gateway.dialects.anthropic import blocks, signatures

# Claude Code opens its system prompt with this line. It changes with each request, so no prefix would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ROLES = {"system": pb.ROLE_SYSTEM, "user": pb.ROLE_USER, "assistant": pb.ROLE_ASSISTANT}


class ChatWriter:
    """Writes in place, since protobuf copies a message into its parent, and an image can be many megabytes."""

    def __init__(self, request: GenerateRequest, tools: Sequence[blocks.CustomTool]) -> None:
        self._request = request
        self._tools = [(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
        self._redefined: dict[str, int] = {}  # by a tool's name, the index of the definition that replaces the others
        # By a message's index. Protobuf would keep every text on the way if they were appended one by one.
        self._thoughts: defaultdict[int, list[str]] = defaultdict(list)
        self._offered = {tool.name for tool in tools if not tool.defer_loading} | {request.tool_choice.name}
        self.places: dict[str, str] = {}  # for a file or tool of the gRPC request, where the caller wrote it

    def write(self, system: Sequence[blocks.TextBlock], messages: Sequence[blocks.MessageParam]) -> None:
        if prompt := "\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in system))):
            self._turn(pb.ROLE_SYSTEM).content.add(text=prompt)
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        for index, message in enumerate(messages):
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            placed = [(f"messages[{index}].content[{number}]", block) for number, block in enumerate(message.content)]
            # Templates expect results right after their calls, so they go before the rest of the user's turn.
            for place, block in paced(sorted(placed, key=lambda pair: pair[1].type != "tool_result")):
                if not (is_cleared and message.role == "system" and block.type == "text"):
                    self._add_block(_ROLES[message.role], block, place)
        for index, thoughts in self._thoughts.items():
            self._request.messages[index].reasoning = "".join(thoughts)
        self._mark_prefill()
        for index, (place, tool) in enumerate(paced(self._tools)):
            if tool.name in self._offered and self._redefined.get(tool.name, index) == index:
                self.places[f"tools[{len(self._request.tools)}]"] = place
                self._request.tools.append(tool.to_proto())

    def _turn(self, role: pb.Role.ValueType) -> pb.Message:
        """In this API, consecutive messages of one role are one turn."""
        messages = self._request.messages
        return messages[-1] if messages and messages[-1].role == role else messages.add(role=role)

    def _add_block(self, role: pb.Role.ValueType, block: blocks.Block, place: str) -> None:
        match block:
            case blocks.ThinkingBlock() if thought := block.thinking or signatures.hidden_thought(block.signature):
                self._turn(role)
                self._thoughts[len(self._request.messages) - 1].append(thought)
            case blocks.ThinkingBlock() | blocks.RedactedThinkingBlock():
                hints.warn("A thought that another server encrypted was left out of the prompt.")
            case blocks.ToolUseBlock(input=given):
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                self._turn(role).tool_calls.add(id=block.id, name=block.name, arguments=arguments)
            case blocks.ToolResultBlock():
                result = self._request.messages.add(role=pb.ROLE_TOOL, tool_call_id=block.tool_use_id)
                if block.is_error or block.status == "failed":  # no chat template has a field for this
                    result.content.add(text="Error:")
                self._add_all(result, block.content, f"{place}.content")
            case blocks.ToolChangeBlock():
                self._change_tools(block, place)
            case _:
                self._add_content(self._turn(role), block, place)

    def _add_all(self, message: pb.Message, content: Sequence[blocks.Content], place: str) -> None:
        for index, block in enumerate(content):
            self._add_content(message, block, f"{place}[{index}]")

    def _add_content(self, message: pb.Message, block: blocks.Content, place: str) -> None:
        match block:
            case blocks.TextBlock():
                message.content.add(text=block.text)
            case blocks.ImageBlock():
                image = self._add_part(message, place).image
                image.url, image.pages = block.source.url, block.pages
            case blocks.ToolReferenceBlock():
                self._offered.add(block.tool_name)
                message.content.add(text=f"The tool {block.tool_name} is available.")
            case blocks.SearchResultBlock():
                self._add_heading(message, block, Title=block.title, Source=block.source)
                self._add_all(message, block.content, f"{place}.content")
            case blocks.DocumentBlock():
                self._add_document(message, block, place)

    def _add_document(self, message: pb.Message, block: blocks.DocumentBlock, place: str) -> None:
        if isinstance(source := block.source, blocks.Base64Source | blocks.UrlSource):
            self._add_heading(message, block, Context=block.context)
            document = self._add_part(message, place).document
            document.url, document.name, document.pages = source.url, block.title, block.pages
            return
        self._add_heading(message, block, Title=block.title, Context=block.context)
        if isinstance(source, blocks.TextSource):
            message.content.add(text=source.data)
        else:
            self._add_all(message, source.content, f"{place}.source.content")

    def _add_part(self, message: pb.Message, place: str) -> pb.Part:
        """An empty part at the end of the last message, which a refusal will call by the caller's `place`."""
        self.places[f"messages[{len(self._request.messages) - 1}].content[{len(message.content)}]"] = place
        return message.content.add()

    def _add_heading(
        self, message: pb.Message, block: blocks.DocumentBlock | blocks.SearchResultBlock, **facts: str
    ) -> None:
        message.content.extend(pb.Part(text=f"{name}: {value}") for name, value in facts.items() if value)
        if block.citations.enabled:
            hints.pass_over("citations")

    def _change_tools(self, block: blocks.ToolChangeBlock, place: str) -> None:
        tool = block.tool if isinstance(block.tool, blocks.ToolByName) else block.tool.definition
        if block.type == "tool_removal":
            self._offered.discard(tool.name)
            return
        self._offered.add(tool.name)
        if isinstance(tool, blocks.CustomTool):
            self._redefined[tool.name] = len(self._tools)
            self._tools.append((f"{place}.tool.definition", tool))

    def _mark_prefill(self) -> None:
        messages = self._request.messages
        if messages and (last := messages[-1]).role == pb.ROLE_ASSISTANT:
            if (
                last.reasoning
                or last.tool_calls
                or any(part.text or not part.HasField("text") for part in last.content)
            ):
                self._request.continue_final_message = True
            else:
                del messages[-1]
