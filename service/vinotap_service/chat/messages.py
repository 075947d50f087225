"""A chat, as the service sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from vinotap_service.chat.formats.calls import Tool, ToolCall

Role = Literal["system", "user", "assistant", "tool"]
Detail = Literal["low", "auto", "high"]


@dataclass(frozen=True, slots=True)
class Picture:
    source: bytes | str  # the file's content, or its URL
    detail: Detail = "auto"
    field: str = "image"  # where it stands in the request, for errors

    @property
    def data(self) -> bytes:
        assert isinstance(self.source, bytes), "a URL is fetched when the request is resolved"
        return self.source


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: tuple[str | Picture, ...]
    name: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    reasoning: str = ""

    def map_images(self, change: Callable[[Picture], str | Picture]) -> Self:
        return replace(self, content=tuple(part if isinstance(part, str) else change(part) for part in self.content))


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    thinking: bool = False
    open_thought: bool = False  # begin the thought in the prompt, even if the template leaves that to the model
    variables: Mapping[str, Any] = field(default_factory=dict)
    tenant: str = ""  # no cache is shared with another
    effort: str | None = None  # of thinking, as the caller named it
    must_call: bool = False
    continues: bool = False  # the last message is the start of the reply

    @property
    def pictures(self) -> list[Picture]:
        return [part for message in self.messages for part in message.content if isinstance(part, Picture)]
