"""A request for a reply, and the checks that it must pass."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Message
from vinotap_service.errors import invalid, over_limit
from vinotap_service.limits import Limits
from vinotap_service.models.variants import FULL_RANK
from vinotap_service.serving.entropy import EntropyOptions
from vinotap_service.serving.options import SamplingOptions, require_range

MAX_TOP_LOGPROBS = 20
_LONGEST_ID = 256
_LONGEST_MS = 10**9

_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


@dataclass(frozen=True, slots=True)
class RawPrompt:
    content: str | list[int]
    field: str = "prompt"


@dataclass(frozen=True, slots=True)
class Wishes:
    """Mirrors Budget in budget.proto. Times are those of time.monotonic()."""

    deadline_ms: float | None = None
    sla_latency_ms: float | None = None
    power_mode: Literal["balanced", "eco-battery", "max-perf"] = "balanced"
    active_rank_override: int | None = None
    max_rank: int | None = None
    queue_by: float = math.inf  # the call's own deadline
    arrived: float = field(default_factory=time.monotonic)

    @property
    def margin_ms(self) -> float:
        """Kept for the reply's end to reach the caller."""
        return min(30 + 0.04 * (self.deadline_ms or 0), 200)

    @property
    def due(self) -> float | None:
        return None if self.deadline_ms is None else self.arrived + (self.deadline_ms - self.margin_ms) / 1000

    def check(self) -> None:
        for name in ("deadline_ms", "sla_latency_ms", "active_rank_override", "max_rank"):
            if (value := getattr(self, name)) is not None:
                require_range(name, value, *((0.001, _LONGEST_MS) if name.endswith("_ms") else (1, FULL_RANK)))


@dataclass(frozen=True, slots=True)
class Request:
    """Has either messages or prompts."""

    messages: list[Message] = field(default_factory=list)
    prompts: list[RawPrompt] = field(default_factory=list)
    options: SamplingOptions = field(default_factory=SamplingOptions)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    ignore_eos: bool = False
    prediction: str = ""
    tools: list[Tool] = field(default_factory=list)
    tool_mode: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""  # the one tool that is required
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    thought_limit: int | None = None  # the governor's
    model: str = ""
    entropy: EntropyOptions | None = None
    wishes: Wishes = field(default_factory=Wishes)
    conversation_id: str = ""
    turn_id: str = ""
    tenant: str = ""
    id: str = ""  # for the logs

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_mode == "none" else self.tools

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls and not self.tool_name

    @property
    def thinking(self) -> bool | None:
        """None if the request does not say."""
        by_effort = None if self.reasoning_effort is None else self.reasoning_effort not in ("none", "minimal")
        wishes = self.enable_thinking, self.template_variables.get("enable_thinking"), by_effort
        return next((wish for wish in wishes if wish is not None), None)

    def check(self, limits: Limits, vocabulary_size: int) -> None:
        """Refuses all that can be refused without building the prompt."""
        self.options.check()
        self.wishes.check()
        self._check_conversation()
        if self.entropy:
            self.entropy.check()
        if self.n < 1:
            raise invalid("n", f"must be at least 1, not {self.n}")
        if self.n > limits.max_n:
            raise over_limit("n", f"{self.n} choices", limits.max_n, "--max-n")
        if "" in self.stop:
            raise invalid("stop", "holds an empty string, which would end every reply before it begins")
        require_range("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be set")
        if self.echo and self.messages:
            raise invalid("echo", "works with a raw prompt only")
        require_tokens("logit_bias", list(self.logit_bias), vocabulary_size)
        for bias in self.logit_bias.values():
            require_range("logit_bias", bias, -100, 100)
        if not isinstance(self.thinking, bool | None):
            raise invalid("chat_template_kwargs", "must have true or false for enable_thinking")
        chat_only = {
            "tools": self.tools,
            "enable_thinking": self.thinking,
            "chat_template_kwargs": self.template_variables,
        }
        for name, value in chat_only.items():
            if value and not self.messages:
                raise invalid(name, "works with messages only, not with a raw prompt")
        self._check_tools()

    def _check_conversation(self) -> None:
        for name in ("conversation_id", "turn_id"):
            if len(getattr(self, name)) > _LONGEST_ID:
                raise invalid(name, f"is longer than {_LONGEST_ID} characters")
        if self.turn_id and not self.conversation_id:
            raise invalid("turn_id", "needs a conversation_id")
        if self.conversation_id and self.n != 1:
            raise invalid("n", "must be 1 in a conversation, which keeps one reply to a turn")
        if self.conversation_id and all(message.role == "system" for message in self.messages):
            raise invalid("conversation_id", "needs messages, and more than a system prompt")

    def _check_tools(self) -> None:
        names: set[str] = set()
        for index, tool in enumerate(self.tools):
            if not _TOOL_NAME.fullmatch(tool.name) or tool.name in names:
                raise invalid(f"tools[{index}].name", 'must be unique, of 1 to 128 letters, digits, "_", "-" or "."')
            names.add(tool.name)
        if self.tool_mode == "required" and not names:
            raise invalid("tool_choice", "requires a call, but the request has no tools")
        if self.tool_name and self.tool_name not in names:
            raise invalid("tool_choice", "names a tool that is not in tools")


def require_tokens(name: str, tokens: list[int], vocabulary_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary_size:
            raise invalid(name, f"holds the token {token}, but this model's are 0 to {vocabulary_size - 1}")
