"""Runs a chat template on messages, with all that the caller wrote escaped for Tokenizer.encode."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from vinotap_service.chat.escaping import Escaper
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.jsontext import map_strings, read_object
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.errors import Reason, RequestError, gist, invalid

# Names that a caller's variables cannot take: ours, and the arguments of transformers' renderer.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(x: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = 0) -> str:
    """Unlike Jinja's own filter, it escapes no HTML and keeps the order of keys."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    """Compiles in a sandbox with the options and helpers of transformers. Raises jinja2.TemplateSyntaxError."""
    extensions = [_GenerationTag, ext.loopcontrols]
    environment = sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(source)


class Markup(str):
    """A part of a message that we wrote, and whose control tokens are meant."""


class Renderer:
    def __init__(self, source: str, special_tokens: dict[str, Any], escaper: Escaper, max_json_depth: int) -> None:
        self.escape, self._unescape = escaper.escape, escaper.unescape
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
        context = {"messages": entries, "tools": tools or None, "documents": None, "add_generation_prompt": open_reply}
        try:
            return compile_template(self._source).render({**context, **self._special_tokens, **variables})
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {self._unescape(gist(error))}."
            raise RequestError(Reason.TEMPLATE_REFUSED, message, "messages") from None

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
        """Any part that is not text stands for an image, whose content is never read."""
        parts = [
            self.escape(part) if isinstance(part, str) and not isinstance(part, Markup) else part
            for part in message.content or ("",)
        ]
        texts = [part for part in parts if isinstance(part, str)]
        if not self.takes_parts or (self.takes_strings and len(parts) == len(texts) == 1):
            return "\n".join(texts)
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
