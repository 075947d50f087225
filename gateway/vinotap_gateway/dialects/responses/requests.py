"""A request for a response, and its gRPC form. Ranges are checked by the service, so that HTTP and gRPC agree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, create_model

import vinotap
from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.fields import Cap, Effort, Int32, Seed, Stop, as_template_kwargs, effort_of, scalar_fields
from vinotap_gateway.core.formats import FormatFields, ResponseFormat, TextOptions
from vinotap_gateway.dialects.responses.items import Item, add_messages
from vinotap_gateway.dialects.responses.tools import Choice, ResponseTool, ToolChoice, add_tools

_LOGPROBS = "message.output_text.logprobs"
_ALWAYS_INCLUDED = "message.input_image.image_url"
# The scalar fields of GenerateRequest that this API spells in another way, or has no room for.
_NOT_SHARED = {
    *("prompt", "max_tokens", "n", "logprobs", "echo", "prediction", "suffix", "truncate"),
    *("conversation_id", "turn_id", "keep_alive_seconds"),
}
# Each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("conversation", "prompt", "moderation"), ()),
    "background": (False,),
    "context_management": ([],),
    # Those of chat completions. Passed over, they would leave out a part of the chat, or a limit.
    **dict.fromkeys(("messages", "conversation_id", "functions", "max_tokens", "max_completion_tokens"), ()),
    "n": (1,),
}
# They label a request, or concern hosted tools, so that nothing is lost without them.
_IDLE = {"client_metadata", "stream_options", "max_tool_calls", *_UNSUPPORTED}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"),
    *("truncation", "metadata", "prompt_cache_key", "safety_identifier", "user"),
)


class ReasoningOptions(Body):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _echoed(asked: ResponseFormat) -> Json:
    if "schema" in (fields := asked.model_extra or {}):
        return {"type": "json_schema", "name": "response", **fields}
    return {"type": "json_object" if asked.type == "json_object" else "text"}


if TYPE_CHECKING:
    _Scalars = Body
else:
    _Scalars = create_model("_Scalars", __base__=Body, **scalar_fields(pb.GenerateRequest.DESCRIPTOR, _NOT_SHARED))


class _Shared(_Scalars):
    """The options that have the same name and meaning in GenerateRequest."""

    parallel_tool_calls: bool = True
    top_k: Cap | None = None
    seed: Seed | None = None
    stop: Stop = []
    stop_token_ids: list[Int32] = []


class ResponseBody(_Shared, FormatFields):
    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 32}]}
    )

    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None  # unset, the response is stored if it can be
    stream: bool = False
    max_output_tokens: Cap | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[ResponseTool] = []
    tool_choice: ToolChoice = Choice(mode="auto")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    include: list[str] = []
    service_tier: str = "auto"
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    def check(self) -> None:
        """Refuses what this server cannot do, and warns of the hints that it passes over."""
        refuse_unsupported(self, _UNSUPPORTED)
        unheeded = [
            *["text.format.description"] * ("description" in (self.text.format.model_extra or {})),
            *["service_tier"] * (self.service_tier not in ("auto", "default")),
            *(f"include {one}" for one in self.include if one not in (_LOGPROBS, _ALWAYS_INCLUDED)),
            *(f"reasoning.{name}" for name in self.reasoning.model_extra or ()),
            *(name for name in self.model_extra or () if name not in _IDLE),
        ]
        for name in unheeded:
            hints.pass_over(name)

    def to_proto(self, items: Sequence[Item]) -> pb.GenerateRequest:
        """`items` are those of the responses before it, and then its own."""
        request = pb.GenerateRequest(
            **{name: getattr(self, name) for name in _Shared.model_fields},
            messages=[vinotap.system(self.instructions)] if self.instructions else [],
            max_tokens=self.max_output_tokens,
            truncate=self.truncation == "auto",
            output_format=self.format_asked(),
            reasoning_effort=effort_of(self.reasoning.effort),
            chat_template_kwargs=as_template_kwargs(self.chat_template_kwargs),
        )
        if self.input and items:
            items[-1].status = "in_progress" if request.continue_final_message else items[-1].status
            request.continue_final_message |= items[-1].is_begun
        request.logprobs = _LOGPROBS in self.include or request.top_logprobs != 0
        add_tools(request, self.tools, self.tool_choice)
        add_messages(request, items)
        return request

    def echo(self) -> Json:
        """The fields that a response repeats."""
        return {
            **{name: getattr(self, name) for name in _ECHOED},
            "parallel_tool_calls": self.parallel_tool_calls,
            "tools": [tool.to_json() for tool in self.tools],
            "tool_choice": self.tool_choice.to_json(),
            "text": {"format": _echoed(self.text.format)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "store": self.store is not False,
            "background": False,
            "service_tier": "default",
        }
