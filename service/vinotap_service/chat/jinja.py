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
from vinotap_service.chat.tool_schemas import SchemaStyle, restyled
from vinotap_service.errors import Reason, RequestError, gist, invalid

# Names that a caller's variables cannot take: ours, and the arguments of transformers' renderer.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
# Templates know only low, medium and high.
_EFFORTS = {None: "medium", "none": "low", "minimal": "low", "max": "high"}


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
        self.escape, self._unescape, self._disguise = escaper.escape, escaper.unescape, escaper.disguise
        self._escape_tag_name = escaper.escape_tag_name
        self.takes_strings = True
        self.takes_parts = False
        self.takes_text_parts = True
        self.no_tools: list[Any] | None = None
        self.nests_results = False  # Gemma 4 wants them in the message of their calls
        self.schema_style: SchemaStyle = "as written"
        self.any_type = "any"
        self._source = source
        self._special_tokens = special_tokens
        self._max_json_depth = max_json_depth

    def render(self, chat: Chat, open_reply: bool = True) -> str:
        if taken := chat.variables.keys() & (_RESERVED | self._special_tokens.keys()):
            raise invalid("chat_template_kwargs", f"cannot set {min(taken)}")
        entries = self._entries(chat.messages)
        # Qwen3-Coder's template makes a tag of each key in a schema that it does not know.
        tools = map_strings(self.describe(chat.tools), self.escape, self._escape_tag_name)
        effort = _EFFORTS.get(chat.effort, chat.effort) if chat.thinking else "low"
        variables = {"reasoning_effort": effort, **map_strings(dict(chat.variables), self.escape)}
        variables |= dict.fromkeys(("enable_thinking", "thinking"), chat.thinking)
        context: dict[str, Any] = {"messages": entries, "tools": tools or self.no_tools, "documents": None}
        context["add_generation_prompt"] = open_reply
        try:
            for function in (tool["function"] for tool in tools):
                function["parameters"] = restyled(
                    function["parameters"], self.schema_style, self._disguise, self.any_type
                )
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

    def arguments_of(self, call: ToolCall) -> dict[str, Any]:
        """Templates expect an object. A broken call is shown too, so that the model can see its mistake."""
        try:
            return read_object(call.arguments, "arguments", self._max_json_depth)
        except RequestError:
            return {"invalid_json": call.arguments}

    def join(self, texts: list[str]) -> str:
        """The parts of a message as one escaped text."""
        return "\n".join(text if isinstance(text, Markup) else self.escape(text) for text in texts)

    def _entries(self, messages: list[Message]) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for entry in map(self._entry, messages):
            if self.nests_results and entry["role"] == "tool" and entries and "tool_calls" in entries[-1]:
                result = {"name": entry.get("name"), "response": entry["content"]}
                entries[-1].setdefault("tool_responses", []).append(result)
            else:
                entries.append(entry)
        return entries

    def _entry(self, message: Message) -> dict[str, Any]:
        functions = [{"name": call.name, "arguments": self.arguments_of(call)} for call in message.tool_calls]
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            # Templates differ in which of these they read.
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": [
                {"id": call.id, "type": "function", "function": function}
                for call, function in zip(message.tool_calls, functions, strict=True)
            ],
        }
        present = map_strings({key: value for key, value in optional.items() if value}, self.escape)
        return {"role": message.role, "content": self._content(message), **present}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        """Any part that is not text stands for an image, whose content is never read."""
        parts = [self.join([part]) if isinstance(part, str) else part for part in message.content or ("",)]
        texts = [part for part in parts if isinstance(part, str)]
        # Several templates read a list of parts in a user's message only.
        is_text = len(parts) == len(texts) and (len(texts) == 1 or message.role != "user" or not self.takes_text_parts)
        if not self.takes_parts or (self.takes_strings and is_text):
            return "\n".join(texts)
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
