"""OpenAI's requests, and their gRPC form. Ranges are checked by the service, so that HTTP and gRPC agree."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from google.protobuf.struct_pb2 import Struct
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, create_model, model_validator

from vinotap.v1 import entropy_pb2
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.budget_pb2 import Budget
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.fields import INT32_MAX, Cap, Effort, Int32, Seed, ToolSpec, effort_of, scalar_fields
from vinotap_gateway.dialects.openai.formats import FormatFields
from vinotap_gateway.dialects.openai.messages import ChatMessage, Prediction

_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
# The scalar fields of GenerateRequest that mean something else in this API, or that it does not offer.
_NOT_SHARED = {"prompt", "max_tokens", "logprobs", "top_logprobs", "prediction", "keep_alive_seconds"}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"], []),
    "web_search_options": (),
    "moderation": (),
    "verbosity": ("medium",),
    "store": (False,),
    "guided_grammar": (),
    "suffix": ("",),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_tool_choice(choice: Any) -> pb.ToolChoice:
    match choice:
        case str() if choice in _TOOL_MODES:
            return pb.ToolChoice(mode=_TOOL_MODES[choice])
        case {"type": "function", "function": {"name": str(name)}} if name:
            return pb.ToolChoice(name=name)
    raise ValueError('must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')


def _as_struct(variables: dict[str, Any]) -> Struct:
    struct = Struct()
    try:
        struct.update(variables)
        # Protobuf allows less nesting than JSON, and checks it only when it parses.
        pb.GenerateUnaryRequest.FromString(
            pb.GenerateUnaryRequest(request=pb.GenerateRequest(chat_template_kwargs=struct)).SerializeToString()
        )
    except Exception:
        message = "chat_template_kwargs is nested too deeply, or holds a number that is too large."
        raise ApiError(400, "invalid_value", message, "chat_template_kwargs") from None
    return struct


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_token_latency: bool = False


class Wave(Body):
    model_config = ConfigDict(extra="forbid")

    period: float | None = None
    amplitude: float | None = None
    offset: float | None = None
    phase: float | None = None


class FutureEntropy(Body):
    model_config = ConfigDict(extra="forbid")

    alpha: float | None = None
    wave: Wave | None = None
    candidates: Int32 | None = None
    top_n: Int32 | None = None
    confidence_threshold: float | None = None
    trace: bool = False

    @model_validator(mode="after")
    def _has_one_schedule(self) -> Self:
        if self.alpha is not None and self.wave:
            raise ValueError("takes alpha or wave, not both")
        return self


if TYPE_CHECKING:
    _Scalars = Body
else:
    _Scalars = create_model("_Scalars", __base__=Body, **scalar_fields(pb.GenerateRequest.DESCRIPTOR, _NOT_SHARED))


class _Shared(_Scalars):
    """The options that have the same name and meaning in GenerateRequest. A new scalar there is taken by itself."""

    top_k: Cap | None = None
    seed: Seed | None = None
    logit_bias: dict[Int32, float] = {}
    stop: Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = []


class GenerationBody(_Shared, FormatFields):
    model_config = ConfigDict(extra="allow")

    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    prompt_cache_key: str | None = None
    tools: list[ToolSpec] = []
    tool_choice: Annotated[Any, AfterValidator(_as_tool_choice)] = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    future_entropy: FutureEntropy | None = None
    active_rank_override: Int32 | None = None

    @property
    def traced(self) -> bool:
        return bool(self.future_entropy and self.future_entropy.trace)

    def to_proto(self) -> pb.GenerateRequest:
        refuse_unsupported(self, _UNSUPPORTED)
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return pb.GenerateRequest(
            **{name: getattr(self, name) for name in _Shared.model_fields},
            max_tokens=max_tokens,
            prediction=self.prediction.text() if self.prediction else "",
            tools=[tool.to_proto() for tool in self.tools],
            tool_choice=self.tool_choice,
            output_format=self.output_format(),
            reasoning_effort=effort_of(self.reasoning_effort),
            chat_template_kwargs=_as_struct(self.chat_template_kwargs),
            future_entropy=entropy_pb2.FutureEntropy(**self.future_entropy.model_dump())
            if self.future_entropy
            else None,
            budget=Budget(active_rank_override=self.active_rank_override),
        )


class ChatBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]}
    )

    messages: list[ChatMessage] = Field(fail_fast=True)
    logprobs: bool = False
    top_logprobs: Int32 = 0

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        for message in self.messages:
            message.add_to(request)
        request.logprobs, request.top_logprobs = self.logprobs, self.top_logprobs
        return request


def _as_prompts(value: Any) -> Any:
    """Text or token ids, alone or in a list, as a list."""
    alone = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    prompts = [value] if alone else value
    if not isinstance(prompts, list) or not prompts or not all(map(_is_prompt, prompts)):
        raise ValueError("must be text, a list of token ids, or a list of one or more of those")
    return prompts


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(token) is int and abs(token) <= INT32_MAX for token in value)
    return isinstance(value, str)


class CompletionBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]})

    prompt: Annotated[
        list[Any], BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]])
    ]
    logprobs: Int32 | None = None
    best_of: int | None = None

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        if self.best_of is not None and self.best_of > (request.n or 1):
            raise ApiError(400, "unsupported", "best_of above n is not supported by this server.", "best_of")
        if len(self.prompt) == 1 and isinstance(self.prompt[0], str):
            request.prompt = self.prompt[0]
        else:
            request.prompts.extend(
                pb.Prompt(text=one) if isinstance(one, str) else pb.Prompt(tokens=pb.TokenIds(ids=one))
                for one in self.prompt
            )
        request.logprobs, request.top_logprobs = self.logprobs is not None, self.logprobs or 0
        return request
