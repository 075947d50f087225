"""A turn, and the JSON that it is stored as. A change that an earlier release cannot read is a new FORMAT."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Document, Message, Part, Picture, Recording

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Turn:
    id: str
    fingerprint: str  # of the messages as they were sent, to tell a repeat from a reused id
    messages: list[Message]
    reply: Message
    finish: str  # "stop", "length", "tool_calls", or "cancelled" if the caller left
    usage: dict[str, int]
    number: int  # from 1
    dropped_turns: int


def write_turn(turn: Turn) -> bytes:
    plain = {name: getattr(turn, name) for name in Turn.__slots__}
    return _dumps(plain | {"messages": list(map(_plain, turn.messages)), "reply": _plain(turn.reply)})


def read_turn(data: bytes) -> Turn:
    plain = json.loads(data)
    return Turn(**plain | {"messages": list(map(_message, plain["messages"])), "reply": _message(plain["reply"])})


def write_messages(messages: list[Message]) -> bytes:
    return _dumps(list(map(_plain, messages)))


def read_messages(data: bytes) -> list[Message]:
    return list(map(_message, json.loads(data)))


def _dumps(plain: object) -> bytes:
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode()


def _plain(message: Message) -> dict[str, Any]:
    return {
        "role": message.role,
        "content": list(map(_plain_part, message.content)),
        "name": message.name,
        "tool_calls": list(map(asdict, message.tool_calls)),
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
    }


def _plain_part(part: Part) -> str | dict[str, str]:
    if isinstance(part, str):
        return part
    content = base64.b64encode(part.source if isinstance(part.source, bytes) else part.source.encode()).decode()
    if isinstance(part, Recording):  # only in a fingerprint: a turn keeps the transcript
        return {"recording": content, "language": part.language}
    # A document is a picture with a name, so that a release which knows only pictures can still read the turn.
    name = {"document": part.name} if isinstance(part, Document) else {}
    return {"picture": content, "detail": part.detail, **name, **({"pages": part.pages} if part.pages else {})}


def _message(plain: dict[str, Any]) -> Message:
    content, calls = tuple(map(_part, plain["content"])), tuple(ToolCall(**one) for one in plain["tool_calls"])
    return Message(plain["role"], content, plain["name"], calls, plain["tool_call_id"], plain["reasoning"])


def _part(plain: str | dict[str, Any]) -> Part:
    if isinstance(plain, str):
        return plain
    file = base64.b64decode(plain["picture"]), plain["detail"], "the history", plain.get("pages", "")
    return Document(*file, plain["document"]) if "document" in plain else Picture(*file)
