"""A request for a reply, as the caller gave it. Each part has the checks that need no model."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from vinotap_service.chat.formats.calls import NAME_CHARACTERS, Tool
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Message
from vinotap_service.config.schema import EntropyOptions, SamplingOptions
from vinotap_service.config.values import InvalidValueError, validate
from vinotap_service.errors import Reason, RequestError, invalid, over_limit, require_range
from vinotap_service.models.variants import FULL_RANK

_MAX_TOP_LOGPROBS = 20
_LONGEST_ID = 256
_LONGEST_MS = 10**9
_LEAST_WAIT_SECONDS = 0.25
_WAVE = ("period", "amplitude", "offset", "phase")
_TOOL_NAME = re.compile(f"[{re.escape(NAME_CHARACTERS)}]{{1,128}}")


@dataclass(frozen=True, slots=True)
class RawPrompt:
    content: str | list[int]
    field: str = "prompt"


@dataclass(frozen=True, slots=True)
class Output:
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    ignore_eos: bool = False
    prediction: str = ""
    format: OutputFormat | None = None

    def check(self, max_n: int) -> None:
        require_range("n", self.n, 1, math.inf)
        if self.n > max_n:
            raise over_limit("n", f"{self.n} choices", max_n, "--max-n")
        if "" in self.stop:
            raise invalid("stop", "holds an empty string, which would end every reply before it begins")
        require_range("top_logprobs", self.top_logprobs, 0, _MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be set")


@dataclass(frozen=True, slots=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""  # the one tool that is required
    parallel: bool = True

    @property
    def offered(self) -> list[Tool]:
        return [] if self.mode == "none" else list(self.tools)

    @property
    def several_calls(self) -> bool:
        return self.parallel and not self.name

    def check(self) -> None:
        names: set[str] = set()
        for index, tool in enumerate(self.tools):
            if not _TOOL_NAME.fullmatch(tool.name) or tool.name in names:
                raise invalid(f"tools[{index}].name", "must be unique, of 1 to 128 letters, digits and any of _-./:")
            names.add(tool.name)
        if self.mode == "required" and not names:
            raise invalid("tool_choice", "requires a call, but the request has no tools")
        if self.name and self.name not in names:
            raise invalid("tool_choice", "names a tool that is not in tools")


@dataclass(frozen=True, slots=True)
class Templating:
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None
    continue_final_message: bool = False

    @property
    def demanded_thinking(self) -> bool | None:
        """None if the request does not say."""
        return self.variables.get("enable_thinking") if self.enable_thinking is None else self.enable_thinking

    @property
    def hinted_thinking(self) -> bool | None:
        """What a model that cannot think may pass over. Granite's and DeepSeek's switch is named `thinking`."""
        if isinstance(switch := self.variables.get("thinking"), bool):
            return switch
        return None if self.reasoning_effort is None else self.reasoning_effort not in ("none", "minimal")


@dataclass(frozen=True, slots=True)
class Budget:
    """Mirrors Budget in budget.proto. Times are those of time.monotonic()."""

    deadline_ms: float | None = None
    sla_latency_ms: float | None = None
    power_mode: Literal["balanced", "eco-battery", "max-perf"] = "balanced"
    active_rank_override: int | None = None
    max_rank: int | None = None
    queue_by: float = math.inf  # the gRPC call's own deadline
    arrived: float = field(default_factory=time.monotonic)

    @property
    def margin_ms(self) -> float:
        """Kept for the reply's end to reach the caller."""
        return min(30 + 0.04 * (self.deadline_ms or 0), 200)

    @property
    def due(self) -> float | None:
        return None if self.deadline_ms is None else self.arrived + (self.deadline_ms - self.margin_ms) / 1000

    @property
    def is_tight(self) -> bool:
        """Whether the request could have to give something up."""
        limited = bool(self.deadline_ms or self.sla_latency_ms)
        return self.power_mode == "eco-battery" or (limited and self.power_mode == "balanced")

    def check(self) -> None:
        for name in ("deadline_ms", "sla_latency_ms", "active_rank_override", "max_rank"):
            if (value := getattr(self, name)) is not None:
                require_range(name, value, *((0.001, _LONGEST_MS) if name.endswith("_ms") else (1, FULL_RANK)))

    @asynccontextmanager
    async def waiting_for(self, what: str) -> AsyncIterator[None]:
        """Bounds, by the deadline, a wait that comes before the engine."""
        # The floor lets a hopeless deadline reach the forecast, whose refusal says what it would take.
        left = None if self.due is None else max(self.due - time.monotonic(), _LEAST_WAIT_SECONDS)
        try:
            async with asyncio.timeout(left):
                yield
        except TimeoutError:
            message = f"The deadline passed while the request waited for {what}."
            raise RequestError(Reason.OVERLOADED, message, "deadline_ms") from None


@dataclass(frozen=True, slots=True)
class Revision:
    """Mirrors Revision in generation.proto."""

    turn_id: str = ""
    question: str | None = None
    continue_reply: bool = False
    later_turns: int = 0

    @property
    def regenerates(self) -> bool:
        return self.question is None and not self.continue_reply


@dataclass(frozen=True, slots=True)
class Request:
    """Has either messages or prompts. One with a revision gets its messages from the store."""

    messages: list[Message] = field(default_factory=list)
    prompts: list[RawPrompt] = field(default_factory=list)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    entropy: EntropyOptions | None = None
    output: Output = field(default_factory=Output)
    tool_use: ToolUse = field(default_factory=ToolUse)
    templating: Templating = field(default_factory=Templating)
    budget: Budget = field(default_factory=Budget)
    conversation_id: str = ""
    turn_id: str = ""
    revision: Revision | None = None
    clear_system_prompt: bool = False
    suffix: str = ""
    truncate: bool = False
    is_streamed: bool = True

    @property
    def begun(self) -> Message | None:
        """The start of the reply, if the caller wrote it."""
        return self.messages[-1] if self.templating.continue_final_message else None

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.revision)

    def check(self, max_n: int) -> None:
        """Comes before the model is leased, so that a bad request loads nothing."""
        for options, prefix in (self.sampling, ""), (self.entropy, "future_entropy."):
            try:
                if options:
                    validate(type(options), vars(options))
            except InvalidValueError as error:
                name = prefix + "wave." * (error.name in _WAVE) + error.name
                raise invalid(name, f"{error.problem}, not {getattr(options, error.name)}") from None
        self.budget.check()
        self._check_conversation()
        self.output.check(max_n)
        if self.output.echo and self.is_chat:
            raise invalid("echo", "works with a raw prompt only")
        for bias in (one for one in self.logit_bias.values() if not -100 <= one <= 100):
            require_range("logit_bias", bias, -100, 100)
        if not isinstance(self.templating.demanded_thinking, bool | None):
            raise invalid("chat_template_kwargs", "must have true or false for enable_thinking")
        chat_only = {
            "tools": self.tool_use.tools,
            "enable_thinking": self.templating.demanded_thinking,
            "chat_template_kwargs": self.templating.variables,
            "continue_final_message": self.templating.continue_final_message,
        }
        for name, value in chat_only.items():
            if value and not self.is_chat:
                raise invalid(name, "works with messages only, not with a raw prompt")
        self.tool_use.check()
        require_range("thinking_budget", self.templating.thinking_budget or 0, 0, math.inf)
        if self.suffix and (self.is_chat or self.output.echo):
            raise invalid("suffix", "works with a raw prompt only, and without echo")
        if begun := self.begun:
            self._check_begun(begun)

    def _check_begun(self, begun: Message) -> None:
        field = "continue_final_message"
        if begun.role != "assistant" or begun.tool_calls or not all(isinstance(part, str) for part in begun.content):
            raise invalid(field, "needs a last message that is an assistant's, with only text")
        if len(self.messages) == 1:
            raise invalid(field, "needs a message before the last one")
        if self.conversation_id:
            raise invalid(field, "cannot be combined with conversation_id")
        if self.output.format and any(begun.content):
            raise invalid(field, "cannot be combined with an output format, which holds for the whole answer")

    def _check_conversation(self) -> None:
        for name in ("conversation_id", "turn_id"):
            if len(getattr(self, name)) > _LONGEST_ID:
                raise invalid(name, f"is longer than {_LONGEST_ID} characters")
        for name in ("turn_id", "revision", "clear_system_prompt"):
            if getattr(self, name) and not self.conversation_id:
                raise invalid(name, "needs a conversation_id")
        if self.conversation_id and self.output.n != 1:
            raise invalid("n", "must be 1 in a conversation, which keeps one reply to a turn")
        if self.clear_system_prompt and self.messages and self.messages[0].role == "system":
            raise invalid("clear_system_prompt", "cannot be combined with a new system prompt")
        only_system = all(message.role == "system" for message in self.messages)
        if self.revision:
            self._check_revision(self.revision, only_system)
        elif self.conversation_id and only_system:
            raise invalid("conversation_id", "needs messages, and more than a system prompt")

    def _check_revision(self, revision: Revision, only_system: bool) -> None:
        if not only_system:
            raise invalid("revision", "uses the stored turn's messages, so the request may hold only a system prompt")
        if not revision.turn_id:
            raise invalid("revision.turn_id", "is missing")
        if revision.turn_id == self.turn_id:
            raise invalid("turn_id", "names the new turn, so it must differ from revision.turn_id")
        require_range("revision.later_turns", revision.later_turns, 0, math.inf)
        if self.templating.continue_final_message:
            raise invalid("continue_final_message", "cannot be combined with a revision; set its continue_reply")
        if revision.continue_reply and self.output.format:
            raise invalid("revision.continue_reply", "cannot be combined with an output format")
