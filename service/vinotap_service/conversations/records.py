"""A turn, and the JSON that it is stored as. Any change here is a new FORMAT, with a migration."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Message, Picture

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
    return {**asdict(message), "content": [part if isinstance(part, str) else _file(part) for part in message.content]}


def _file(picture: Picture) -> dict[str, str]:
    source = picture.source if isinstance(picture.source, bytes) else picture.source.encode()
    return {"picture": base64.b64encode(source).decode(), "detail": picture.detail}


def _message(plain: dict[str, Any]) -> Message:
    content = tuple(
        part if isinstance(part, str) else Picture(base64.b64decode(part["picture"]), part["detail"], "the history")
        for part in plain["content"]
    )
    calls = tuple(ToolCall(**one) for one in plain["tool_calls"])
    return Message(plain["role"], content, plain["name"], calls, plain["tool_call_id"], plain["reasoning"])
