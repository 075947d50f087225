"""The events of a reply, which mirror GenerateResponse."""

from dataclasses import dataclass, replace
from typing import Literal

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.engine.job import Finish
from vinotap_service.engine.logprobs import Candidate

Lever = Literal["lookahead", "thinking", "picture_tiles", "rank"]


@dataclass(frozen=True, slots=True)
class ScoredToken:
    id: int
    data: bytes
    logprob: float | None


@dataclass(frozen=True, slots=True)
class Traced:
    alpha: float
    candidates: list[tuple[Candidate, bytes]]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: ScoredToken
    top: list[ScoredToken]
    text_offset: int
    lookahead: Traced | None = None


@dataclass(frozen=True, slots=True)
class Accepted:
    id: str
    model: str
    system_fingerprint: str
    prompt_tokens: int
    choices: int
    warnings: tuple[str, ...] = ()
    dropped_messages: int = 0


@dataclass(frozen=True, slots=True)
class Text:
    choice: int
    text: str
    logprobs: list[TokenLogprob]


@dataclass(frozen=True, slots=True)
class PromptScores:
    """A piece of the log probabilities of the Echo events that follow. A whole prompt's would take much memory."""

    logprobs: list[TokenLogprob]
    is_first: bool


@dataclass(frozen=True, slots=True)
class Echo(Text):
    pass


@dataclass(frozen=True, slots=True)
class Reasoning(Text):
    pass


@dataclass(frozen=True, slots=True)
class CallPiece:
    choice: int
    index: int
    id: str  # this and the name are in a call's first piece only
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Called:
    choice: int
    call: ToolCall


@dataclass(frozen=True, slots=True)
class ChoiceEnd:
    choice: int
    reason: Finish | Literal["tool_calls", "cancelled"]
    stop_string: str = ""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True, slots=True)
class Timing:
    queue_ms: float
    ttft_ms: float
    total_ms: float
    tokens_per_second: float
    load_ms: float = 0


@dataclass(frozen=True, slots=True)
class StoredTurn:
    conversation_id: str
    turn_id: str
    number: int
    dropped_turns: int
    repeated: bool = False


@dataclass(frozen=True, slots=True)
class Spending:
    rank: int
    given_up: tuple[Lever, ...] = ()
    budget_held: bool | None = None
    cut_short: bool = False


@dataclass(frozen=True, slots=True)
class Done:
    usage: Usage
    timing: Timing
    turn: StoredTurn | None = None
    spending: Spending | None = None  # None if nothing was generated


Event = Accepted | PromptScores | Text | CallPiece | Called | ChoiceEnd | Done


def join_texts(events: list[Event]) -> list[Event]:
    """Neighbouring pieces of one kind and choice become one, since each message has its cost."""
    joined: list[Event] = []
    for event in events:
        last = joined[-1] if joined else None
        if (
            isinstance(event, Text)
            and isinstance(last, Text)
            and (type(last), last.choice) == (type(event), event.choice)
        ):
            joined[-1] = type(event)(event.choice, last.text + event.text, last.logprobs + event.logprobs)
        elif isinstance(event, CallPiece) and isinstance(last, CallPiece) and last.choice == event.choice:
            joined[-1] = replace(last, arguments=last.arguments + event.arguments)
        else:
            joined.append(event)
    return joined
