"""The `context` of /api/generate: the chat so far, as numbers that the caller sends back.

Ollama's numbers are tokens. These are the messages' text, three bytes to a number, so that the next request is a chat
like any other: its template is right, its text stays text, and its oldest turns can be dropped.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from vinotap.v1 import message_pb2
from vinotap.v1.message_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, Message, Part
from vinotap_gateway.core.errors import ApiError

_WIDTH = 3  # bytes; four would not fit a signed 32-bit number
_MOST_MESSAGES = 10_000  # bounds the work that comes before --max-messages is checked
_Said = tuple[Literal["ROLE_SYSTEM", "ROLE_USER", "ROLE_ASSISTANT"], str]
_CHAT: TypeAdapter[list[_Said]] = TypeAdapter(Annotated[list[_Said], Field(max_length=_MOST_MESSAGES, fail_fast=True)])


def encode(messages: Sequence[Message], dropped: int, answer: str) -> list[int]:
    """Leaves out the images, as Ollama does, and the messages that were dropped to fit the context."""
    system = [one for one in messages if one.role == ROLE_SYSTEM]
    kept = [*system, *messages[len(system) + dropped :], Message(role=ROLE_ASSISTANT, content=[Part(text=answer)])]
    chat = [(message_pb2.Role.Name(one.role), "".join(part.text for part in one.content)) for one in kept]
    data = _CHAT.dump_json(chat)  # type: ignore[arg-type]
    return [int.from_bytes(data[at : at + _WIDTH].ljust(_WIDTH)) for at in range(0, len(data), _WIDTH)]


def decode(context: Sequence[int]) -> list[Message]:
    try:
        chat = _CHAT.validate_json(b"".join(number.to_bytes(_WIDTH) for number in context)) if context else []
    except (ValueError, OverflowError):
        raise ApiError(400, "invalid_value", "context must be that of a reply of this server.", "context") from None
    return [Message(role=message_pb2.Role.Value(role), content=[Part(text=text)]) for role, text in chat]
