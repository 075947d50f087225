"""Protobuf requests to the service's own types."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from google.protobuf import struct_pb2

from vinotap.limits import require_counts
from vinotap.v1 import budget_pb2, entropy_pb2, generation_pb2, message_pb2
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Document, Message, Part, Picture, Recording
from vinotap_service.config.schema import EntropyOptions, Limits, SamplingOptions
from vinotap_service.errors import invalid, over_limit
from vinotap_service.media.documents.selection import read_ranges
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.generate.request import Budget, Output, RawPrompt, Request, Revision, Templating, ToolUse

_Chatting = generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest


def _names(enum: Any, prefix: str, unspecified: str | None) -> dict[int, Any]:
    """An enum's values by the names that the service uses, such as "eco-battery"."""
    names = {value: name.removeprefix(prefix).lower().replace("_", "-") for name, value in enum.items()}
    return names | {0: unspecified}


_ROLES = _names(message_pb2.Role, "ROLE_", None)
_DETAILS = _names(message_pb2.ImageDetail, "IMAGE_DETAIL_", "auto")
_TOOL_MODES = _names(generation_pb2.ToolMode, "TOOL_MODE_", "auto")
_POWER_MODES = _names(budget_pb2.PowerMode, "POWER_MODE_", "balanced")
_EFFORTS = _names(generation_pb2.ReasoningEffort, "REASONING_EFFORT_", None)


async def read_generate(
    request: generation_pb2.GenerateRequest, limits: Limits, seconds_left: float | None, is_streamed: bool
) -> Request:
    """Also makes the checks that need no model. `seconds_left` is the time until the call's own deadline."""
    budget = _budget(request.budget, math.inf if seconds_left is None else time.monotonic() + seconds_left)
    return await on_thread(_read_generate, request, limits, budget, is_streamed)


async def read_tokenize(request: generation_pb2.TokenizeRequest, limits: Limits) -> Request:
    return await on_thread(_read_tokenize, request, limits)


def _read_generate(
    request: generation_pb2.GenerateRequest, limits: Limits, budget: Budget, is_streamed: bool
) -> Request:
    is_chat = bool(request.messages) or request.HasField("revision")
    _require_one_input(is_chat, request.HasField("prompt"), bool(request.prompts))
    # Lists are counted before they are read, so that a huge one is refused quickly.
    require_counts(request, limits)
    if len(request.prompts) > limits.max_prompts:
        raise over_limit("prompts", f"{len(request.prompts)} entries", limits.max_prompts, "--max-prompts")
    values: dict[str, Any] = given(request) | {
        name: tuple(getattr(request, name)) for name in ("stop", "stop_token_ids")
    }
    prompts = [_prompt(prompt, f"prompts[{index}]") for index, prompt in enumerate(request.prompts)]
    read = Request(
        messages=_messages(request.messages),
        prompts=[RawPrompt(values["prompt"])] if "prompt" in values else prompts,
        sampling=SamplingOptions(**_same_named(SamplingOptions, values)),
        logit_bias=dict(request.logit_bias),
        seed=values.get("seed"),
        entropy=_entropy(request.future_entropy) if "future_entropy" in values else None,
        output=Output(**_same_named(Output, values), format=_output_format(request.output_format)),
        tool_use=_tool_use(request, values.get("parallel_tool_calls", True)),
        templating=_templating(request, values.get("thinking_budget")),
        budget=budget,
        conversation_id=request.conversation_id,
        turn_id=request.turn_id,
        revision=Revision(**given(request.revision)) if "revision" in values else None,
        clear_system_prompt=request.clear_system_prompt,
        suffix=request.suffix,
        truncate=request.truncate,
        is_streamed=is_streamed,
    )
    read.check(limits.max_n)
    return read


def _read_tokenize(request: generation_pb2.TokenizeRequest, limits: Limits) -> Request:
    _require_one_input(bool(request.messages), request.HasField("prompt"))
    require_counts(request, limits)
    prompts = [] if request.messages else [RawPrompt(request.prompt)]
    output, tool_use = Output(format=_output_format(request.output_format)), _tool_use(request)
    read = Request(
        _messages(request.messages), prompts, output=output, tool_use=tool_use, templating=_templating(request)
    )
    read.check(limits.max_n)
    return read


def given(message: Any) -> dict[str, Any]:
    """The fields that are set."""
    return {field.name: value for field, value in message.ListFields()}


def _same_named(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {one.name: values[one.name] for one in fields(kind) if one.name in values}


def _budget(budget: budget_pb2.Budget, queue_by: float) -> Budget:
    values: dict[str, Any] = given(budget) | {"power_mode": _known(_POWER_MODES, budget.power_mode, "power_mode")}
    return Budget(**values, queue_by=queue_by)


def _entropy(message: entropy_pb2.FutureEntropy) -> EntropyOptions:
    return EntropyOptions(**given(message) | given(message.wave) | {"wave": message.HasField("wave")})


def _tool_use(request: _Chatting, parallel: bool = True) -> ToolUse:
    tools = tuple(Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in request.tools)
    choice = request.tool_choice
    mode: Any = "required" if choice.HasField("name") else _known(_TOOL_MODES, choice.mode, "tool_choice")
    return ToolUse(tools, mode, choice.name, parallel)


def _templating(request: _Chatting, thinking_budget: int | None = None) -> Templating:
    return Templating(
        request.enable_thinking if request.HasField("enable_thinking") else None,
        _known(_EFFORTS, request.reasoning_effort, "reasoning_effort"),
        _plain(struct_pb2.Value(struct_value=request.chat_template_kwargs)),
        thinking_budget,
        request.continue_final_message,
    )


def _plain(value: struct_pb2.Value) -> Any:
    match kind := value.WhichOneof("kind"):
        case "struct_value":
            return {key: _plain(item) for key, item in value.struct_value.fields.items()}
        case "list_value":
            return [_plain(item) for item in value.list_value.values]
        case "number_value" if value.number_value.is_integer():
            return int(value.number_value)  # protobuf has only floats, and a template would print "3.0"
        case None | "null_value":
            return None
        case _:
            return getattr(value, kind)


def _output_format(output: generation_pb2.OutputFormat) -> OutputFormat | None:
    match kind := output.WhichOneof("kind"):
        case "json_object" if output.json_object:
            return OutputFormat("json_schema", '{"type": "object"}')
        case "json_schema" | "regex":
            return OutputFormat(kind, getattr(output, kind))
        case "choice":
            return OutputFormat(kind, tuple(output.choice.values))
    return None


def _known(names: Mapping[int, Any], value: int, field: str) -> Any:
    if value not in names:
        raise invalid(field, f"has the unknown value {value}")
    return names[value]


def _require_one_input(*inputs: bool) -> None:
    if not any(inputs):
        raise invalid("messages", "is empty; send at least one message, or a prompt")
    if sum(inputs) > 1:
        raise invalid("prompt", "cannot be combined with another input; send only one of messages, prompt and prompts")


def _prompt(prompt: generation_pb2.Prompt, field: str) -> RawPrompt:
    return RawPrompt(list(prompt.tokens.ids) if prompt.HasField("tokens") else prompt.text, field)


def _messages(messages: Sequence[message_pb2.Message]) -> list[Message]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: message_pb2.Message, field: str) -> Message:
    if not _ROLES.get(message.role):
        raise invalid(f"{field}.role", "must be ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT or ROLE_TOOL")
    if message.tool_calls and message.role != message_pb2.ROLE_ASSISTANT:
        raise invalid(f"{field}.tool_calls", "belongs in an assistant's message only")
    return Message(
        _ROLES[message.role],
        tuple(_part(part, f"{field}.content[{index}]") for index, part in enumerate(message.content)),
        message.name,
        tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls),
        message.tool_call_id,
        message.reasoning,
    )


def _part(part: message_pb2.Part, field: str) -> Part:
    if (kind := part.WhichOneof("kind")) == "text":
        return part.text
    if not (kind and (which := (file := getattr(part, kind)).WhichOneof("source"))):
        raise invalid(field, "must hold text, or an image, a document or audio with data or a url")
    if kind == "audio":
        return Recording(getattr(file, which), file.language, field)
    read_ranges(file.pages, field)
    common = getattr(file, which), _known(_DETAILS, file.detail, f"{field}.detail"), field, file.pages
    return Document(*common, file.name) if kind == "document" else Picture(*common)
