"""Runs a chat template on messages, with all that the caller wrote escaped for Tokenizer.encode."""

from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.jsontext import map_strings, read_object
from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.errors import Reason, RequestError, gist, invalid

# The renderer's own arguments.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}


class Markup(str):
    """A part of a message that we wrote, and whose control tokens are meant."""


class Renderer:
    def __init__(self, source: str, special_tokens: dict[str, Any], tokenizer: Tokenizer, max_json_depth: int) -> None:
        self.escape = tokenizer.escape
        self.takes_strings = True
        self.takes_parts = False
        self._source = source
        self._special_tokens = special_tokens
        self._max_json_depth = max_json_depth

    def render(self, chat: Chat, open_reply: bool = True) -> str:
        if taken := chat.variables.keys() & (_RESERVED | self._special_tokens.keys()):
            raise invalid("chat_template_kwargs", f"cannot set {min(taken)}")
        entries = [self._entry(message, f"messages[{index}]") for index, message in enumerate(chat.messages)]
        tools = map_strings(self.describe(chat.tools), self.escape)
        variables = {**map_strings(dict(chat.variables), self.escape), "enable_thinking": chat.thinking}
        try:
            [text], _ = render_jinja_template(
                [entries],
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=open_reply,
                **self._special_tokens,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {Tokenizer.unescape(gist(error))}."
            raise RequestError(Reason.TEMPLATE_REFUSED, message, "messages") from None
        return str(text)

    def describe(self, tools: list[Tool]) -> list[dict[str, Any]]:
        described = []
        for index, tool in enumerate(tools):
            parameters = read_object(tool.parameters, f"tools[{index}].parameters", self._max_json_depth)
            parameters = parameters or {"type": "object", "properties": {}}
            function = {"name": tool.name, "description": tool.description, "parameters": parameters}
            described.append({"type": "function", "function": function})
        return described

    def calls_of(self, message: Message, field: str) -> list[tuple[ToolCall, dict[str, Any]]]:
        """Each call with its arguments as an object, which is how templates expect them."""
        return [
            (call, read_object(call.arguments, f"{field}.tool_calls[{index}].arguments", self._max_json_depth))
            for index, call in enumerate(message.tool_calls)
        ]

    def _entry(self, message: Message, field: str) -> dict[str, Any]:
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            # Templates differ in which of these they read.
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
                for call, arguments in self.calls_of(message, field)
            ],
        }
        present = map_strings({key: value for key, value in optional.items() if value}, self.escape)
        return {"role": message.role, "content": self._content(message), **present}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts = [part if isinstance(part, Picture | Markup) else self.escape(part) for part in message.content or ("",)]
        texts = [part for part in parts if isinstance(part, str)]
        if not self.takes_parts or (self.takes_strings and len(parts) == len(texts) == 1):
            return "\n".join(texts)
        return [{"type": "image"} if isinstance(part, Picture) else {"type": "text", "text": part} for part in parts]
