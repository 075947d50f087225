"""The routes under /chat: conversations that the service keeps."""

import base64
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

import vinotap
from vinotap.fairness import paced
from vinotap.messages import image_url
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1 import message_pb2
from vinotap.v1.budget_pb2 import Budget
from vinotap.v1.conversation_pb2 import GetConversationResponse
from vinotap_gateway.core.accounts import ACCOUNT
from vinotap_gateway.core.bodies import Body, documented, read_body, read_request
from vinotap_gateway.core.context import client_of, options_of
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import Cap, Detail, Int32
from vinotap_gateway.core.formats import FormatFields
from vinotap_gateway.core.replies import measurements
from vinotap_gateway.core.streams import SSE, Stream
from vinotap_gateway.core.whole import whole

router = APIRouter(prefix="/chat", tags=["conversations"])

_FRAMING = replace(
    SSE, failure=lambda error: {"type": "error", "message": str(error), "code": error.code}, ends_failures=True
)


class SessionBody(Body):
    session_id: str = Field(min_length=1)


class TurnBody(FormatFields):
    message: str
    session_id: str = ""
    turn_id: str = ""
    system_prompt: str = ""
    images: list[str] = Field(default=[])
    detail: Detail = "auto"
    model: str = ""
    max_new_tokens: Cap | None = None
    temperature: float | None = None
    top_k: Cap | None = None
    top_p: float | None = None
    enable_thinking: bool | None = None
    active_rank_override: Int32 | None = None

    def to_proto(self) -> pb.GenerateRequest:
        if not (self.message.strip() or self.images):
            raise ApiError(400, "invalid_value", "message is empty.", "message")
        question = vinotap.user(*(image_url(url, self.detail) for url in paced(self.images)), self.message)
        return pb.GenerateRequest(
            messages=[vinotap.system(self.system_prompt), question] if self.system_prompt else [question],
            conversation_id=self.session_id or uuid.uuid4().hex,
            max_tokens=self.max_new_tokens,
            output_format=self.format_asked(),
            budget=Budget(active_rank_override=self.active_rank_override),
            **self.model_dump(include={"turn_id", "model", "temperature", "top_k", "top_p", "enable_thinking"}),
        )


@router.post("", openapi_extra=documented(TurnBody))
async def chat(request: Request) -> Response:
    """Answers the next message of a conversation."""
    _, message = await read_request(request, TurnBody, TurnBody.to_proto)
    events = client_of(request).generate(message)
    return Stream(_chunks(events, request.state.received_at), _FRAMING, options_of(request).keep_alive)


@router.get("/history")
async def history(request: Request, session_id: str) -> Response:
    """A whole conversation, including turns that no longer fit the context."""
    stored = await client_of(request).conversation(session_id)
    ACCOUNT.get().hold_parsed(stored.ByteSize())
    return await whole(lambda: _history(session_id, stored), 0)


@router.get("/sessions")
async def sessions(request: Request, limit: Int32 = 100, after: str = "") -> Response:
    """A page of conversations, in the order of their ids. Send `next` as `after` for the page that follows."""
    page = await client_of(request).conversations(limit, after)
    listed = [
        {"session_id": one.id, "title": one.title, "turns": one.turns, "last_active_ago_s": round(one.idle_seconds, 3)}
        for one in page.conversations
    ]
    return JSONResponse({"sessions": listed, "next": page.next_page_token or None})


@router.post("/reset", openapi_extra=documented(SessionBody))
async def reset(request: Request) -> Response:
    """Deletes a conversation."""
    # A form on another site can set a query, but cannot send JSON.
    in_query = "origin" not in request.headers and request.query_params.get("session_id")
    session_id = in_query or (await read_body(request, SessionBody)).session_id
    return JSONResponse({"session_id": session_id, "deleted": await client_of(request).delete_conversation(session_id)})


async def _chunks(events: AsyncGenerator[pb.GenerateResponse, None], began: float) -> AsyncGenerator[Json | None, None]:
    async with aclosing(events):
        accepted, text, reason = (await anext(events)).accepted, "", pb.FINISH_REASON_UNSPECIFIED
        yield None
        async for event in events:
            text, reason = text + event.text, event.finish_reason or reason
            if piece := event.text or event.reasoning:
                elapsed = round(1000 * (time.monotonic() - began), 1)
                yield {"type": "token" if event.text else "reasoning", "text": piece, "elapsed_ms": elapsed}
            elif event.HasField("done"):
                usage, facts = event.done.usage, measurements(event.done, accepted.warnings)
                yield {
                    "type": "done",
                    "session_id": facts.pop("conversation_id"),
                    "model": accepted.model,
                    "full_response": text,
                    "finish_reason": pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower(),
                    "total_tokens": usage.completion_tokens,
                    "tps": facts.pop("tokens_per_second"),
                    "queue_wait_ms": facts.pop("queue_ms"),
                    "prefill_n": usage.prompt_tokens - usage.cached_tokens,
                    **facts,
                }


def _history(session_id: str, stored: GetConversationResponse) -> Json:
    said = list(map(_said, stored.system))
    for turn in paced(stored.turns):
        # Skip the system messages that a turn began with: the system prompt in force is listed first.
        opening = next(index for index, one in enumerate(turn.messages) if one.role != message_pb2.ROLE_SYSTEM)
        said += [*map(_said, turn.messages[opening:]), _said(turn.reply) | ({"stopped": True} if turn.stopped else {})]
    idle = round(stored.conversation.idle_seconds, 3)
    return {"session_id": session_id, "turns": len(stored.turns), "last_active_ago_s": idle, "history": said}


def _said(message: message_pb2.Message) -> Json:
    files = [part.image.data for part in message.content if part.HasField("image")]
    # The media type may be wrong. Browsers and the service both detect an image's format from its content.
    extras = {
        "images": [f"data:image/png;base64,{base64.b64encode(one).decode()}" for one in files],
        "documents": [part.document.name for part in message.content if part.HasField("document")],
        "reasoning": message.reasoning,
    }
    return {
        "role": message_pb2.Role.Name(message.role).removeprefix("ROLE_").lower(),
        "content": "\n".join(part.text for part in message.content if part.HasField("text")),
        **{name: value for name, value in extras.items() if value},
    }
