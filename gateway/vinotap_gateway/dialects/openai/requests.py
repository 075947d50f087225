"""OpenAI's requests, and their gRPC form. Ranges are checked by the service, so that HTTP and gRPC agree."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, create_model, model_validator

from vinotap.fairness import checkpoint
from vinotap.v1 import entropy_pb2
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.budget_pb2 import Budget
from vinotap_gateway.core.bodies import Body, pass_over_hints, refuse_unsupported
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.fields import (
    INT32_MAX,
    Cap,
    Effort,
    Int32,
    Seed,
    Stop,
    as_template_kwargs,
    effort_of,
    scalar_fields,
)
from vinotap_gateway.core.formats import FormatFields
from vinotap_gateway.core.tools import ToolFields
from vinotap_gateway.dialects.openai import extensions
from vinotap_gateway.dialects.openai.messages import ChatMessage, Prediction

# The scalar fields of GenerateRequest that mean something else in this API, or that it does not offer.
_NOT_SHARED = {"prompt", "max_tokens", "logprobs", "top_logprobs", "prediction", "keep_alive_seconds"}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"], []),
    "web_search_options": (),
    "moderation": (),
    **extensions.UNSUPPORTED,
}
_HINTS: dict[str, tuple[Any, ...]] = {
    "verbosity": ("medium",),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "prompt_cache_options": ({},),
    **extensions.HINTS,
}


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
    stop: Stop = []
    stop_token_ids: list[Int32] = []


class GenerationBody(_Shared, FormatFields, ToolFields):
    model_config = ConfigDict(extra="allow")

    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    prompt_cache_key: str | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    future_entropy: FutureEntropy | None = None
    active_rank_override: Int32 | None = None

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, data: Any) -> Any:
        return extensions.with_our_names(data)

    @property
    def traced(self) -> bool:
        return bool(self.future_entropy and self.future_entropy.trace)

    def to_proto(self) -> pb.GenerateRequest:
        # Load generators send min_tokens beside ignore_eos, which already keeps the reply from ending.
        refuse_unsupported(self, _UNSUPPORTED | ({} if getattr(self, "ignore_eos", False) else {"min_tokens": (0,)}))
        pass_over_hints(self, _HINTS)
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return pb.GenerateRequest(
            **{name: getattr(self, name) for name in _Shared.model_fields},
            max_tokens=max_tokens,
            prediction=self.prediction.text() if self.prediction else "",
            **self.tool_fields(),
            output_format=self.format_asked(),
            reasoning_effort=effort_of(self.reasoning_effort),
            chat_template_kwargs=as_template_kwargs(self.chat_template_kwargs),
            future_entropy=entropy_pb2.FutureEntropy(**self.future_entropy.model_dump())
            if self.future_entropy
            else None,
            budget=Budget(active_rank_override=self.active_rank_override),
        )


class ChatBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]}
    )

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: Int32 = 0
    add_generation_prompt: bool | None = None
    reasoning: extensions.Reasoning | None = Field(
        default=None, validation_alias=AliasChoices("reasoning", "thinking", "think")
    )

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        for message in self.messages:
            message.add_to(request)
        request.logprobs, request.top_logprobs = self.logprobs, self.top_logprobs
        self._continue_if_asked(request)
        if wish := self.reasoning:
            request.reasoning_effort = effort_of(self.reasoning_effort or wish.as_effort())
            if wish.budget is not None and wish.budget >= 0 and not request.HasField("thinking_budget"):
                request.thinking_budget = wish.budget
        return request

    def _continue_if_asked(self, request: pb.GenerateRequest) -> None:
        last = self.messages[-1] if self.messages else None
        request.continue_final_message |= bool(last and last.prefix)
        if self.add_generation_prompt and request.continue_final_message:
            problem = "cannot be true where the last message is to be continued"
        elif self.add_generation_prompt is False and last and last.role != "assistant":
            problem = "can be false only if the last message is an assistant's, which is then continued"
        else:
            request.continue_final_message |= self.add_generation_prompt is False
            return
        raise ApiError(400, "invalid_value", f"add_generation_prompt {problem}.", "add_generation_prompt")


def _as_prompts(value: Any) -> Any:
    """Text or token ids, alone or in a list, as a list."""
    alone = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    prompts = [value] if alone else value
    if not isinstance(prompts, list) or not prompts or not all(map(_is_prompt, prompts)):
        raise ValueError("must be text, a list of token ids, or a list of one or more of those")
    return prompts


def _is_prompt(value: Any) -> bool:
    checkpoint()
    if isinstance(value, list):
        return all(type(token) is int and abs(token) <= INT32_MAX for token in value)
    return isinstance(value, str)


Prompts = Annotated[
    list[Any], BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]])
]


def as_prompt(given: str | list[int]) -> pb.Prompt:
    checkpoint()
    return pb.Prompt(text=given) if isinstance(given, str) else pb.Prompt(tokens=pb.TokenIds(ids=given))


class CompletionBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]})

    prompt: Prompts
    logprobs: Int32 | None = None
    best_of: int | None = None

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        if self.best_of is not None and self.best_of > (request.n or 1):
            raise ApiError(400, "unsupported", "best_of above n is not supported by this server.", "best_of")
        if len(self.prompt) == 1 and isinstance(self.prompt[0], str):
            request.prompt = self.prompt[0]
        else:
            request.prompts.extend(map(as_prompt, self.prompt))
        request.logprobs, request.top_logprobs = self.logprobs is not None, self.logprobs or 0
        return request
