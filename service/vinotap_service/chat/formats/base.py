"""What a chat format provides. Each format is a file in this folder, listed in `FORMATS`."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from vinotap_service.chat.formats.calls import Call, Piece, Tool
from vinotap_service.chat.formats.thoughts import ThoughtTags

Rewrite = Callable[[str], str]


class Clues(NamedTuple):
    source: str  # of the chat template
    sample: str  # what it renders for a chat with a tool and a call; empty if it refuses
    is_token: Callable[[str], bool]


class CallParser(Protocol):
    """Reads the calls of one reply. Its results must not depend on how the text is split."""

    def push(self, text: str, last: bool) -> tuple[list[Piece], str | None]:
        """Takes text from an opening tag on. Returns pieces, and the text after the call (None until it ends)."""


@dataclass(frozen=True)
class ChatFormat(abc.ABC):
    """Has no state, so formats compare by class."""

    prompt_tags: ClassVar[tuple[str, ...]] = ()  # tags of prompts only, which a caller's text must not forge
    handover: ClassVar[str | None] = None  # a control token that ends the reply, to wait for the tools' results
    thought_tags: ClassVar[ThoughtTags | None] = None  # None: look for the common ones in the template
    tool_prompt: ClassVar[str] = ""  # a system prompt with `{tools}` in it; empty if the template shows the tools
    reminders: ClassVar[Mapping[str, str]] = {}  # with `tool_prompt`: a line for the last message, by its role

    def list_tools(self, functions: list[dict[str, Any]]) -> str:
        """The text for `{tools}`."""
        return "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)

    @abc.abstractmethod
    def recognises(self, clues: Clues) -> bool: ...

    @property
    @abc.abstractmethod
    def tags(self) -> tuple[str, ...]:
        """The tags that the model writes in calls. Other control tokens never reach the parser."""

    @abc.abstractmethod
    def openings(self, answering: bool) -> tuple[str, ...]:
        """The texts that begin a call. `answering` is true once the reply has answer text."""

    @abc.abstractmethod
    def parser(self, tools: Sequence[Tool]) -> CallParser: ...

    @abc.abstractmethod
    def write(self, calls: list[Call], escape: Rewrite) -> str:
        """Earlier calls as the model would write them, for a template that leaves them out of the history."""

    @abc.abstractmethod
    def grammar(self, schemas: list[tuple[Tool, dict[str, Any]]], several: bool, free_text: bool, tag: Rewrite) -> str:
        """Lark rules that define `calls`, which allows plain text too if `free_text`. `tag` spells a tag in Lark."""
