"""Short ways to build chat messages."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from vinotap.v1 import message_pb2
from vinotap.v1.message_pb2 import Image, Message, Part, Tool, ToolCall

Detail = Literal["auto", "low", "high"]

_DETAILS = {
    "auto": message_pb2.IMAGE_DETAIL_AUTO,
    "low": message_pb2.IMAGE_DETAIL_LOW,
    "high": message_pb2.IMAGE_DETAIL_HIGH,
}


def image(source: bytes | str | os.PathLike[str], detail: Detail = "auto") -> Part:
    """An image from its bytes, a local file, a data URI or an http(s) URL."""
    if isinstance(source, str) and source[:8].lower().startswith(("data:", "http://", "https://")):
        return image_url(source, detail)
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    return Part(image=Image(data=data, detail=_detail(detail)))


def image_url(url: str, detail: Detail = "auto") -> Part:
    """An image that the service resolves. It never reads a local file, so `url` may be untrusted."""
    return Part(image=Image(url=url, detail=_detail(detail)))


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


def _detail(name: str) -> message_pb2.ImageDetail.ValueType:
    if name not in _DETAILS:
        raise ValueError(f"detail must be auto, low or high, not {name!r}")
    return _DETAILS[name]
