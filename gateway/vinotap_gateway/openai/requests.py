"""OpenAI's requests, and their gRPC form. Ranges are checked by the service, so that both APIs agree."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from vinotap.v1 import entropy_pb2
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.budget_pb2 import Budget
from vinotap_gateway.bodies import Body, refuse_unsupported
from vinotap_gateway.errors import ApiError
from vinotap_gateway.openai.formats import FormatFields
from vinotap_gateway.openai.messages import ChatMessage, Prediction
from vinotap_gateway.openai.thinking import Effort, as_struct, effort_of
from vinotap_gateway.openai.tools import ToolSpec, read_tool_choice

_INT32_MAX = 2**31 - 1

Int32 = Annotated[int, Field(ge=-_INT32_MAX, le=_INT32_MAX)]
# Any cap that large means "no cap".
Cap = Annotated[int, Field(ge=-_INT32_MAX), AfterValidator(lambda value: min(value, _INT32_MAX))]
# OpenAI's schema rounds the bounds of 64 bits outwards, and some clients send unsigned seeds.
Seed = Annotated[int, Field(gt=-(2**64), lt=2**64), AfterValidator(lambda value: (value + 2**63) % 2**64 - 2**63)]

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


class _Shared(Body):
    """The options that have the same name and meaning in GenerateRequest."""

    model: str = ""
    temperature: float | None = None
    top_p: float | None = None
    top_k: Cap | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    seed: Seed | None = None
    do_sample: bool | None = None
    n: Int32 | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = []
    echo: bool = False
    ignore_eos: bool = False
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    conversation_id: str = ""
    turn_id: str = ""


class GenerationBody(_Shared, FormatFields):
    model_config = ConfigDict(extra="allow")

    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    prompt_cache_key: str | None = None
    tools: list[ToolSpec] = []
    tool_choice: Annotated[Any, AfterValidator(read_tool_choice)] = None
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
            chat_template_kwargs=as_struct(self.chat_template_kwargs),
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
        return all(type(token) is int and abs(token) <= _INT32_MAX for token in value)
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
        if self.best_of is not None and self.best_of > (self.n or 1):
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
