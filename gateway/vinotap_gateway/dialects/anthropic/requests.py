"""Anthropic's request, and its gRPC form. Ranges are checked by the service, so that HTTP and gRPC agree."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.bodies import Body, pass_over_hints, refuse_unsupported
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.fields import Cap, Effort, as_template_kwargs, effort_of
from vinotap_gateway.core.formats import Constraint, FormatFields, TextOptions
from vinotap_gateway.dialects.anthropic.blocks import OR_TEXT, CustomTool, EffortConfig, MessageParam, TextBlock
from vinotap_gateway.dialects.anthropic.chat import ChatWriter
from vinotap_gateway.dialects.anthropic.errors import NO_THREADS

_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "any": pb.TOOL_MODE_REQUIRED}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "container": (), "compaction": ()}
_HINTS: dict[str, tuple[Any, ...]] = {"context_management": ({},), "task_budget": (), "speed": ("standard",)}
_HINTS |= dict.fromkeys(("reasoning_effort", "verbosity", "min_tokens", "stop_token_ids", "chat_template"), ())


class ToolChoiceParam(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("a choice of type tool needs the field name")
        return self

    def to_proto(self) -> pb.ToolChoice:
        return pb.ToolChoice(name=self.name) if self.type == "tool" else pb.ToolChoice(mode=_TOOL_MODES[self.type])


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Cap | None = None
    display: str = ""


class OutputConfig(EffortConfig, TextOptions):
    model_config = ConfigDict(extra="allow")

    def constraints(self, param: str) -> Iterator[Constraint]:
        """Unlike the other dialects, this one heeds `effort`, so there is no warning of it."""
        return self.format.constraints(f"{param}.format")


class RequestMetadata(Body):
    user_id: str | None = None


class MessagesBody(FormatFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]},
    )

    model: str = ""
    system: Annotated[list[TextBlock], OR_TEXT] = []
    messages: list[MessageParam] = Field(min_length=1)
    tools: list[CustomTool] = []
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    max_tokens: Cap | None = None
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: Cap | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False
    metadata: RequestMetadata = RequestMetadata()

    _places: dict[str, str] = PrivateAttr()

    def to_proto(self) -> pb.GenerateRequest:
        if "thread" in (self.model_extra or ()):
            raise ApiError(400, NO_THREADS, "thread is not supported by this server. Send the whole chat without it.")
        refuse_unsupported(self, _UNSUPPORTED)
        pass_over_hints(self, _HINTS)
        pass_over_hints(self.output_config, _HINTS)
        request = pb.GenerateRequest(
            model=self.model,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            tool_choice=self.tool_choice.to_proto(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            output_format=self.format_asked(),
            enable_thinking=self.enable_thinking,
            chat_template_kwargs=as_template_kwargs(self.chat_template_kwargs),
            reasoning_effort=effort_of(self._effort()),
            thinking_budget=self.thinking.budget_tokens if self.thinking and self.thinking.type == "enabled" else None,
        )
        (chat := ChatWriter(request, self.tools)).write(self.system, self.messages)
        self._places = chat.places
        return request

    @property
    def hides_thoughts(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    @property
    def places(self) -> dict[str, str]:
        """After `to_proto`: the caller's names for the fields of the gRPC request."""
        return self._places | {
            "stop": "stop_sequences",
            "continue_final_message": "A prefill",
            "output_format": "output_format" if self.output_format else "output_config.format",
            "thinking_budget": "thinking.budget_tokens",
        }

    def _effort(self) -> Effort | None:
        """Thinking is always a hint, since coding agents ask it of every model."""
        kind = self.thinking.type if self.thinking else None
        if kind == "disabled":
            return "none"
        efforts = [*(one.output_config.effort for one in reversed(self.messages)), self.output_config.effort]
        return next(filter(None, efforts), "medium" if kind else None)
