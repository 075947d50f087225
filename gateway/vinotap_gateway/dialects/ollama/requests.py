"""Ollama's requests, and their gRPC form."""

import json
import re
from typing import Any, Literal

from pydantic import ConfigDict, Field

from vinotap.messages import image_url
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1 import message_pb2
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.fields import Cap, Effort, Int32, Seed, ToolSpec, effort_of

# Unsupported options that would change the reply, each with its neutral values. Options that only tune llama.cpp's
# runtime, such as num_ctx and num_thread, are ignored: here the operator sets those.
_UNSUPPORTED_OPTIONS = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,), "repeat_last_n": (-1, 64)}
_UNSUPPORTED_FIELDS = {"suffix": ("",), "template": ("",), "context": ([],)}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"[0-9]{1,19}(?:\.[0-9]*)?|\.[0-9]+", "|".join(filter(None, _SECONDS))
_DURATION = re.compile(rf"[-+]?(?:(?:{_NUMBER})(?:e[-+]?[0-9]{{1,2}})?|(?:(?:{_NUMBER})(?:{_UNIT})){{1,9}})")


def _seconds(duration: object) -> float | None:
    """Reads a number of seconds, or a Go duration such as "1h30m". None if it is neither."""
    if not isinstance(duration, str | int | float) or not _DURATION.fullmatch(text := str(duration)):
        return None
    parts = re.findall(rf"([0-9.]+(?:e[-+]?[0-9]+)?)({_UNIT}|)", text)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) * (-1 if text[0] == "-" else 1)


class ShowBody(Body):
    model: str = ""
    name: str = ""  # as older clients call it


class Options(Body):
    model_config = ConfigDict(extra="allow")

    num_predict: Cap = -1
    seed: Seed = -1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Cap | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(default=None, alias="repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] = []

    def fields(self) -> dict[str, Any]:
        refuse_unsupported(self, _UNSUPPORTED_OPTIONS)
        same = {name: getattr(self, name) for name in Options.model_fields.keys() - {"num_predict", "seed"}}
        max_tokens = self.num_predict if self.num_predict >= 0 else None
        return {**same, "max_tokens": max_tokens, "seed": None if self.seed == -1 else self.seed}


class Function(Body):
    name: str
    arguments: dict[str, Any] = {}


class ToolCall(Body):
    id: str = ""
    function: Function


class Message(Body):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def to_proto(self) -> message_pb2.Message:
        images = [image_url(one if one.startswith("data:") else f"data:;base64,{one}") for one in self.images]
        return message_pb2.Message(
            role=message_pb2.Role.Value(f"ROLE_{self.role.upper()}"),
            content=[*images, message_pb2.Part(text=self.content)],
            name=self.tool_name,
            tool_calls=[
                message_pb2.ToolCall(id=call.id, name=call.function.name, arguments=json.dumps(call.function.arguments))
                for call in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
            reasoning=self.thinking,
        )


class OllamaBody(Body):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Effort | None = None
    options: Options = Options()
    logprobs: bool = False
    top_logprobs: Int32 = 0
    keep_alive: Any = None

    def to_proto(self) -> pb.GenerateRequest:
        """The request has no prompt and no messages if the caller only wants the model loaded or unloaded."""
        refuse_unsupported(self, _UNSUPPORTED_FIELDS)
        same = self.model_dump(include={"model", "logprobs", "top_logprobs"})
        request = pb.GenerateRequest(keep_alive_seconds=_seconds(self.keep_alive), **same, **self.options.fields())
        if self.format == "json":
            request.output_format.json_object = True
        elif self.format:
            request.output_format.json_schema = json.dumps(self.format)
        if isinstance(self.think, bool):
            request.enable_thinking = self.think
        else:
            request.reasoning_effort = effort_of(self.think)
        return request


class OllamaChatBody(OllamaBody):
    messages: list[Message] = Field(default=[], fail_fast=True)
    tools: list[ToolSpec] = []

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        request.messages.extend(message.to_proto() for message in self.messages)
        request.tools.extend(tool.to_proto() for tool in self.tools)
        return request


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        if self.raw and (self.system or self.images):
            raise ApiError(400, "unsupported", "raw cannot be combined with system or images.", "raw")
        if self.raw and self.prompt:
            request.prompt = self.prompt
        elif self.prompt or self.images:
            system = [Message(role="system", content=self.system)] if self.system else []
            messages = [*system, Message(role="user", content=self.prompt, images=self.images)]
            request.messages.extend(message.to_proto() for message in messages)
        return request
