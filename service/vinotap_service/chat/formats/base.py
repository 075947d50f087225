"""What a chat format provides. Each format is a file in this folder, listed in `FORMATS`."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from vinotap_service.chat.formats.calls import Call, Tool
from vinotap_service.chat.formats.scanner import Reading, Scanner
from vinotap_service.chat.formats.thoughts import ThoughtTags

Rewrite = Callable[[str], str]
Schemas = list[tuple[Tool, dict[str, Any]]]


class Clues(NamedTuple):
    sample: str  # what the template renders for a chat with a call of the tool "lookup", or as much as it takes of that
    is_token: Callable[[str], bool]
    parameters: int  # of the model; 0 if unknown


@dataclass(frozen=True)
class ChatFormat(abc.ABC):
    """Has no state, so formats compare by class."""

    prompt_tags: ClassVar[tuple[str, ...]] = ()  # tags of prompts only, which a caller's text must not forge
    handover: ClassVar[str | None] = None  # a control token that ends the reply, to wait for the tools' results
    thought_tags: ClassVar[ThoughtTags | None] = None  # None: look for the common ones in the template
    ends_thought: ClassVar[bool] = False  # whether its models may begin a call without closing their thought
    answer_opening: ClassVar[tuple[str, ...]] = ()  # the tokens before every answer; `read` must take them
    tool_prompt: ClassVar[str] = ""  # a system prompt with `{tools}` in it; empty if the template shows the tools
    reminders: ClassVar[Mapping[str, str]] = {}  # with `tool_prompt`: a line for the last message, by its role
    # If a template drops the text before a call, that text is put into `preamble`, in front of `call_start`.
    call_start: ClassVar[str] = ""
    preamble: ClassVar[str] = "{}"

    def list_tools(self, tools: list[dict[str, Any]]) -> str:
        """The text for `{tools}`, from the tools as a template gets them."""
        return "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)

    @abc.abstractmethod
    def recognises(self, clues: Clues) -> bool: ...

    @property
    @abc.abstractmethod
    def tags(self) -> tuple[str, ...]:
        """The tags that the model writes in calls, the opening one first. Other control tokens are not read."""

    @abc.abstractmethod
    def openings(self, answering: bool) -> tuple[str, ...]:
        """The texts that begin a call. `answering` is true once the reply has answer text."""

    @abc.abstractmethod
    def read(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        """Reads from an opening on, at least that far. Gives the calls there, and as text whatever is no call."""

    @abc.abstractmethod
    def write(self, calls: list[Call], escape: Rewrite) -> str:
        """Earlier calls as the model would write them, for a template that leaves them out of the history."""

    @abc.abstractmethod
    def grammar(self, schemas: Schemas, several: bool, free_text: bool, tag: Rewrite) -> str:
        """Lark rules that define `calls`, which allows plain text too if `free_text`. `tag` spells a tag in Lark."""
