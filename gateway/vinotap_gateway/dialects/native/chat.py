"""The routes under /chat: conversations that the service keeps."""

import base64
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

import vinotap
from vinotap import AsyncClient
from vinotap.fairness import paced
from vinotap.messages import image_url
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1 import message_pb2
from vinotap.v1.budget_pb2 import Budget
from vinotap.v1.conversation_pb2 import Conversation, GetConversationResponse
from vinotap_gateway.core.accounts import ACCOUNT
from vinotap_gateway.core.bodies import Body, documented, read_body, read_request
from vinotap_gateway.core.context import ask_each, client_of, options_of
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import Cap, Detail, Int32
from vinotap_gateway.core.files import File, InputAudio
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


class RenameBody(SessionBody):
    title: str


class RevisionBody(Body):
    turn_id: str
    question: str | None = None
    continue_reply: bool = False
    later_turns: Int32 = 0

    def to_proto(self) -> pb.Revision:
        if self.question is not None and self.continue_reply:
            raise ApiError(400, "invalid_value", "revision has either question or continue_reply.", "revision")
        return pb.Revision(**self.model_dump(exclude_defaults=True))


class TurnBody(FormatFields):
    message: str = ""
    session_id: str = ""
    turn_id: str = ""
    system_prompt: str = ""
    clear_system_prompt: bool = False
    revision: RevisionBody | None = None
    images: list[str] = Field(default=[])
    documents: list[File] = Field(default=[])
    recordings: list[InputAudio] = Field(default=[])
    detail: Detail = "auto"
    model: str = ""
    max_new_tokens: Cap | None = None
    temperature: float | None = None
    top_k: Cap | None = None
    top_p: float | None = None
    enable_thinking: bool | None = None
    active_rank_override: Int32 | None = None

    def to_proto(self) -> pb.GenerateRequest:
        has_question = bool(self.message.strip() or self.images or self.documents or self.recordings)
        if not (has_question or self.revision):
            raise ApiError(400, "invalid_value", "message is empty.", "message")
        same = {"turn_id", "clear_system_prompt", "model", "temperature", "top_k", "top_p", "enable_thinking"}
        request = pb.GenerateRequest(
            messages=[vinotap.system(self.system_prompt)] if self.system_prompt else [],
            conversation_id=self.session_id or uuid.uuid4().hex,
            revision=self.revision.to_proto() if self.revision else None,
            max_tokens=self.max_new_tokens,
            output_format=self.format_asked(),
            budget=Budget(active_rank_override=self.active_rank_override),
            **self.model_dump(include=same),
        )
        if has_question:
            self._write_question(request.messages.add(role=message_pb2.ROLE_USER))
        return request

    def _write_question(self, question: message_pb2.Message) -> None:
        question.content.extend(image_url(url, self.detail) for url in paced(self.images))
        for document in paced(self.documents):
            document.add_document_to(question)
        for recording in paced(self.recordings):
            recording.add_to(question)
        question.content.add(text=self.message)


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
    return await whole(lambda: _history(stored), 0)


@router.get("/sessions")
async def sessions(request: Request, limit: Int32 = 100, after: str = "") -> Response:
    """A page of conversations, in the order of their ids. Send `next` as `after` for the page that follows."""
    page = await client_of(request).conversations(limit, after)
    return JSONResponse({"sessions": list(map(_summary, page.conversations)), "next": page.next_page_token or None})


@router.post("/rename", openapi_extra=documented(RenameBody))
async def rename(request: Request) -> Response:
    """Sets a conversation's title."""
    body = await read_body(request, RenameBody)
    await client_of(request).rename_conversation(body.session_id, body.title)
    return JSONResponse(body.model_dump())


@router.post("/reset", openapi_extra=documented(SessionBody))
async def reset(request: Request) -> Response:
    """Deletes a conversation."""
    # A form on another site can set a query, but cannot send JSON.
    in_query = "origin" not in request.headers and request.query_params.get("session_id")
    session_id = in_query or (await read_body(request, SessionBody)).session_id
    deleted = await (client := client_of(request)).delete_conversation(session_id)
    if len(await client.replicas()) > 1:  # only the replica that is making a first turn knows of it
        answers = await ask_each(client, partial(AsyncClient.delete_conversation, conversation_id=session_id))
        deleted = deleted or any(answers.values())
    return JSONResponse({"session_id": session_id, "deleted": deleted})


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
                    "finish_reason": _name_of(reason),
                    "total_tokens": usage.completion_tokens,
                    "tps": facts.pop("tokens_per_second"),
                    "queue_wait_ms": facts.pop("queue_ms"),
                    "prefill_n": usage.prompt_tokens - usage.cached_tokens,
                    **facts,
                }


def _name_of(reason: pb.FinishReason.ValueType) -> str:
    return pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()


def _summary(conversation: Conversation) -> Json:
    return {
        "session_id": conversation.id,
        "title": conversation.title,
        "turns": conversation.turns,
        "last_active_ago_s": round(conversation.idle_seconds, 3),
        "expires_in_s": round(conversation.expires_in_seconds, 3),
    }


def _history(stored: GetConversationResponse) -> Json:
    said, replies = list(map(_said, stored.system)), []
    for turn in paced(stored.turns):
        # Skip the system messages that a turn began with: the system prompt in force is listed first.
        opening = next(index for index, one in enumerate(turn.messages) if one.role != message_pb2.ROLE_SYSTEM)
        said += [*map(_said, turn.messages[opening:]), _said(turn.reply) | ({"stopped": True} if turn.stopped else {})]
        replies.append({"turn_id": turn.id, "index": len(said) - 1, "finish_reason": _name_of(turn.finish_reason)})
    return {**_summary(stored.conversation), "history": said, "replies": replies}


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
