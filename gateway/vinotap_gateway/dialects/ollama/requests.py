"""Ollama's requests, and their gRPC form."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

import vinotap
from vinotap.fairness import paced
from vinotap.messages import image_url
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1 import message_pb2
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body, pass_over_hints, refuse_unsupported
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.fields import Arguments, Cap, Effort, Int32, Seed, Stop, effort_of
from vinotap_gateway.core.formats import FormatFields
from vinotap_gateway.core.tools import ToolFields
from vinotap_gateway.dialects.ollama import context

# Each is listed with the values that ask for nothing.
_UNSUPPORTED_OPTIONS = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,)}
_UNSUPPORTED_FIELDS = {"suffix": ("",), "template": ("",), "context": ([],), "_debug_render_only": (False,)}
_HINTS: dict[str, tuple[Any, ...]] = {
    "shift": (False,),
    **dict.fromkeys(("enable_thinking", "reasoning_effort", "chat_template_kwargs", "verbosity"), ()),
}
# These tune llama.cpp's runtime. Here the operator does that.
RUNTIME_OPTIONS = dict.fromkeys(("num_ctx", "num_batch", "num_keep", "num_gpu", "main_gpu", "num_thread"), ())
_BARE_TEMPLATE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_LONGEST_DURATION = 400  # characters; the pattern holds the GIL for as long as it reads
_NUMBER, _UNIT = r"[0-9]{1,19}(?:\.[0-9]*)?|\.[0-9]+", "|".join(filter(None, _SECONDS))
_DURATION = re.compile(rf"[-+]?(?:(?:{_NUMBER})(?:e[-+]?[0-9]{{1,2}})?|(?:(?:{_NUMBER})(?:{_UNIT})){{1,9}})")


def seconds_of(duration: object) -> float | None:
    """Reads a number of seconds, or a Go duration such as "1h30m". None if it is neither."""
    text = str(duration) if isinstance(duration, str | int | float) else ""
    if len(text) > _LONGEST_DURATION or not _DURATION.fullmatch(text):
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
    repetition_window: Cap | None = Field(default=None, alias="repeat_last_n")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Stop = []

    def fields(self) -> dict[str, Any]:
        refuse_unsupported(self, _UNSUPPORTED_OPTIONS)
        pass_over_hints(self, RUNTIME_OPTIONS | {"dry_multiplier": (0,), "xtc_probability": (0,)})
        same = {name: getattr(self, name) for name in Options.model_fields.keys() - {"num_predict", "seed"}}
        max_tokens = self.num_predict if self.num_predict >= 0 else None
        return {**same, "max_tokens": max_tokens, "seed": None if self.seed == -1 else self.seed}


class Function(Body):
    name: str
    arguments: Arguments = "{}"


class ToolCall(Body):
    id: str = ""
    function: Function


def _as_role(role: Any) -> Any:
    return role.lower().replace("developer", "system") if isinstance(role, str) else role


class Message(Body):
    role: Annotated[Literal["system", "user", "assistant", "tool", "thinking"], BeforeValidator(_as_role)]
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def to_proto(self) -> message_pb2.Message:
        images = [image_url(one if one.startswith("data:") else f"data:;base64,{one}") for one in paced(self.images)]
        return message_pb2.Message(
            role=message_pb2.Role.Value(f"ROLE_{self.role.upper()}"),
            content=[*images, message_pb2.Part(text=self.content)],
            name=self.tool_name,
            tool_calls=[
                message_pb2.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
            reasoning=self.thinking,
        )


def _with_thoughts(messages: list[Message]) -> Iterator[Message]:
    """Continue sends a thought as a message of its own, before the reply that it led to."""
    thoughts: list[str] = []
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role != "thinking":
            yield message.model_copy(update={"thinking": "".join(thoughts) + message.thinking}) if thoughts else message
            thoughts = []
        elif following and following.role in ("thinking", "assistant"):
            thoughts.append(message.content + message.thinking)
        else:
            hints.warn('A message with the role "thinking" was passed over, since no assistant\'s message follows it.')
            thoughts = []


class OllamaBody(FormatFields):
    model: str = ""
    stream: bool = True
    think: bool | Effort | None = None
    options: Options = Options()
    logprobs: bool = False
    top_logprobs: Int32 = 0
    keep_alive: Any = None
    truncate: bool = True

    def to_proto(self) -> pb.GenerateRequest:
        """The request has no prompt and no messages if the caller only wants the model loaded or unloaded."""
        refuse_unsupported(self, _UNSUPPORTED_FIELDS)
        if self.format and not isinstance(self.format, dict) and self.format not in ("json", "text"):
            raise ApiError(400, "invalid_value", 'format must be "json" or a JSON Schema.', "format")
        pass_over_hints(self, _HINTS)
        request = pb.GenerateRequest(
            keep_alive_seconds=seconds_of(self.keep_alive),
            output_format=self.format_asked(),
            **self.model_dump(include={"model", "logprobs", "top_logprobs"}),
            **self.options.fields(),
        )
        if isinstance(self.think, bool):
            request.enable_thinking = self.think
        else:
            request.reasoning_effort = effort_of(self.think)
        return request


class OllamaChatBody(OllamaBody, ToolFields):
    messages: list[Message] = []
    continue_final_message: bool = True

    def to_proto(self) -> pb.GenerateRequest:
        request, messages = super().to_proto(), list(_with_thoughts(self.messages))
        if self.messages and not messages:
            raise ApiError(400, "invalid_value", "messages holds nothing but thoughts.", "messages")
        request.messages.extend(message.to_proto() for message in paced(messages))
        request.MergeFrom(pb.GenerateRequest(truncate=self.truncate, **self.tool_fields()))
        # Ollama goes on from a last message of the assistant's. Front ends use that to continue a reply.
        if (
            self.continue_final_message
            and len(messages) > 1
            and (last := messages[-1]).role == "assistant"
            and last.content
        ):
            # A format or a required call holds for a whole answer, so those get a new one.
            is_held = request.HasField("output_format") or bool(request.tool_choice.name)
            is_held = is_held or request.tool_choice.mode == pb.TOOL_MODE_REQUIRED
            request.continue_final_message = not (is_held or last.tool_calls or last.images)
        return request


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[int] = []
    images: list[str] = []
    raw: bool = False

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            message = 'template is not supported, except "{{ .Prompt }}". Render it yourself, and set raw.'
            raise ApiError(400, "unsupported", message, "template")
        if name := next((name for name in ("suffix", "raw", "template") if getattr(self, name)), None):
            if self.system or self.images or self.context:
                raise ApiError(400, "unsupported", f"{name} cannot be combined with system, images or context.", name)
            if self.prompt or self.suffix:
                request.prompt, request.suffix = self.prompt, self.suffix
        elif self.prompt or self.images:
            earlier = context.decode(self.context)
            if self.system:
                earlier = [
                    vinotap.system(self.system),
                    *(one for one in earlier if one.role != message_pb2.ROLE_SYSTEM),
                ]
            request.messages.extend(
                [*earlier, Message(role="user", content=self.prompt, images=self.images).to_proto()]
            )
            request.truncate = self.truncate
        return request
