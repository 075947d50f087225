"""Short ways to build chat messages."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from vinotap.v1 import message_pb2
from vinotap.v1.message_pb2 import Audio, Document, Image, Message, Part, Tool, ToolCall

Detail = Literal["auto", "low", "high"]
File = bytes | str | os.PathLike[str]

_DETAILS = {
    "auto": message_pb2.IMAGE_DETAIL_AUTO,
    "low": message_pb2.IMAGE_DETAIL_LOW,
    "high": message_pb2.IMAGE_DETAIL_HIGH,
}


def image(source: File, detail: Detail = "auto", *, pages: str = "") -> Part:
    """An image from its bytes, a local file, a data URI or an http(s) URL. `pages` picks among those of a TIFF."""
    return Part(image=Image(**_source(source), detail=_detail(detail), pages=pages))


def image_url(url: str, detail: Detail = "auto", *, pages: str = "") -> Part:
    """An image that the service resolves. It never reads a local file, so `url` may be untrusted."""
    return Part(image=Image(url=url, detail=_detail(detail), pages=pages))


def document(source: File, detail: Detail = "auto", *, name: str | None = None, pages: str = "") -> Part:
    """A PDF, a picture or a text file, from the same sources as `image`. `pages` is such as "1-3,7".

    The model is shown `name`, which for a local file is by default the file's name.
    """
    if name is None:
        name = "" if isinstance(source, bytes) or _is_url(source) else Path(source).name
    name = name.encode(errors="replace").decode()  # a file's name need not be Unicode
    return Part(document=Document(**_source(source), name=name, pages=pages, detail=_detail(detail)))


def audio(source: File, *, language: str = "") -> Part:
    """A recording, from the same sources as `image`. The model gets its transcript."""
    return Part(audio=Audio(**_source(source), language=language))


def system(*content: str | Part) -> Message:
    return _message(message_pb2.ROLE_SYSTEM, content)


def user(*content: str | Part) -> Message:
    return _message(message_pb2.ROLE_USER, content)


def assistant(*content: str | Part, tool_calls: Iterable[ToolCall] = ()) -> Message:
    message = _message(message_pb2.ROLE_ASSISTANT, content)
    message.tool_calls.extend(tool_calls)
    return message


def tool(name: str, description: str = "", parameters: Mapping[str, Any] | None = None, strict: bool = False) -> Tool:
    """A function that the model may call. `parameters` is a JSON Schema."""
    return Tool(name=name, description=description, parameters=json.dumps(parameters or {}), strict=strict)


def tool_result(call: ToolCall, *content: str | Part) -> Message:
    message = _message(message_pb2.ROLE_TOOL, content)
    message.tool_call_id, message.name = call.id, call.name
    return message


def _message(role: message_pb2.Role.ValueType, content: tuple[str | Part, ...]) -> Message:
    return Message(role=role, content=[Part(text=part) if isinstance(part, str) else part for part in content])


def _is_url(source: File) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("data:", "http://", "https://"))


def _source(source: File) -> dict[str, Any]:
    if isinstance(source, bytes):
        return {"data": source}
    return {"url": source} if _is_url(source) else {"data": Path(source).read_bytes()}


def _detail(name: str) -> message_pb2.ImageDetail.ValueType:
    if name not in _DETAILS:
        raise ValueError(f"detail must be auto, low or high, not {name!r}")
    return _DETAILS[name]
