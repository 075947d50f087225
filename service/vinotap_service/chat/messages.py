"""A chat, as the service sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeVar

from vinotap_service.chat.formats.calls import Tool, ToolCall

Role = Literal["system", "user", "assistant", "tool"]
Detail = Literal["low", "auto", "high"]
Kind = TypeVar("Kind")


@dataclass(frozen=True, slots=True)
class File:
    source: bytes | str  # the file's content, or its URL

    @property
    def data(self) -> bytes:
        assert isinstance(self.source, bytes), "a URL is fetched when the request is resolved"
        return self.source


@dataclass(frozen=True, slots=True)
class Page:
    """A page of a PDF or TIFF. It is rendered only once the chat is known to fit the context."""

    digest: bytes  # of the file
    index: int  # among a PDF's pages or a TIFF's subfiles
    size: tuple[int, int]  # in pixels
    has_text: bool = False  # which the model gets too, so that it needs no zoom on small print


@dataclass(frozen=True, slots=True)
class Picture(File):
    detail: Detail = "auto"
    field: str = "image"  # where it stands in the request, for errors
    pages: str = ""  # those that the caller chose, such as "1-3,7"
    page: Page | None = None  # the one that this picture shows, once the file has been read


@dataclass(frozen=True, slots=True)
class Document(File):
    detail: Detail = "auto"
    field: str = "document"
    pages: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Recording(File):
    language: str = ""
    field: str = "audio"
    transcript: str | None = None  # once it has been transcribed
    warnings: tuple[str, ...] = ()  # of the transcription


Attachment = Picture | Document | Recording
Part = str | Attachment


@dataclass(frozen=True, slots=True)
class Message:
    """A template gets only text and pictures: the other parts are turned into those first."""

    role: Role
    content: tuple[Part, ...]
    name: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    pages: int = 0  # of the documents that have been read into the content

    def map_parts(self, kind: type[Kind], change: Callable[[Kind], Part]) -> Self:
        return replace(self, content=tuple(change(part) if isinstance(part, kind) else part for part in self.content))

    def map_images(self, change: Callable[[Picture], Part]) -> Self:
        return self.map_parts(Picture, change)


def parts_of(messages: list[Message], kind: type[Kind]) -> list[Kind]:
    return [part for message in messages for part in message.content if isinstance(part, kind)]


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
        return parts_of(self.messages, Picture)
