"""ConversationService."""

import time
from dataclasses import asdict
from datetime import UTC, datetime

from vinotap.v1 import conversation_pb2 as pb
from vinotap.v1 import conversation_pb2_grpc, generation_pb2, message_pb2
from vinotap_service.chat.messages import Message, Part, Picture, Recording
from vinotap_service.conversations import records
from vinotap_service.conversations.store import Head, Key, Snapshot, not_found
from vinotap_service.errors import require_range
from vinotap_service.host.service import Service
from vinotap_service.processes.threads import on_thread
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context

_DEFAULT_PAGE, _LARGEST_PAGE = 100, 1000


class ConversationServicer(conversation_pb2_grpc.ConversationServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._ttl = service.conversation_ttl

    async def GetConversation(self, request: pb.GetConversationRequest, context: Context) -> pb.GetConversationResponse:
        async with handling("GetConversation", context, self._service) as caller:
            known = await self._service.store.read(Key(caller.tenant, request.conversation_id), None)
            if not known.head.turns:
                raise not_found()
            return await on_thread(_whole, known, self._ttl)

    async def ListConversations(
        self, request: pb.ListConversationsRequest, context: Context
    ) -> pb.ListConversationsResponse:
        async with handling("ListConversations", context, self._service) as caller:
            require_range("page_size", size := request.page_size or _DEFAULT_PAGE, 1, _LARGEST_PAGE)
            heads = await self._service.store.page(caller.tenant, request.page_token, size + 1)
            token = heads[size - 1].id if len(heads) > size else ""
            listed = [_summary(head, self._ttl) for head in heads[:size]]
            return pb.ListConversationsResponse(conversations=listed, next_page_token=token)

    async def RenameConversation(
        self, request: pb.RenameConversationRequest, context: Context
    ) -> pb.RenameConversationResponse:
        async with handling("RenameConversation", context, self._service) as caller:
            await self._service.conversations.rename(Key(caller.tenant, request.conversation_id), request.title)
            return pb.RenameConversationResponse()

    async def DeleteConversation(
        self, request: pb.DeleteConversationRequest, context: Context
    ) -> pb.DeleteConversationResponse:
        async with handling("DeleteConversation", context, self._service) as caller:
            deleted = await self._service.conversations.delete(Key(caller.tenant, request.conversation_id))
            return pb.DeleteConversationResponse(deleted=deleted)


def _whole(known: Snapshot, ttl: float) -> pb.GetConversationResponse:
    system, turns = records.read_messages(known.head.system), map(records.read_turn, known.turns)
    return pb.GetConversationResponse(
        conversation=_summary(known.head, ttl), system=map(_message, system), turns=map(_turn, turns)
    )


def _summary(head: Head, ttl: float) -> pb.Conversation:
    idle = max(time.time() - head.active_at, 0)
    summary = pb.Conversation(
        id=head.id, turns=head.turns, title=head.title, idle_seconds=idle, expires_in_seconds=max(ttl - idle, 0)
    )
    summary.last_active.FromDatetime(datetime.fromtimestamp(head.active_at, UTC))
    return summary


def _turn(turn: records.Turn) -> pb.Turn:
    messages, reply = map(_message, turn.messages), _message(turn.reply)
    reason = generation_pb2.FinishReason.Value(f"FINISH_REASON_{turn.finish.upper()}")
    return pb.Turn(id=turn.id, messages=messages, reply=reply, stopped=turn.finish == "cancelled", finish_reason=reason)


def _message(message: Message) -> message_pb2.Message:
    return message_pb2.Message(
        role=message_pb2.Role.Value(f"ROLE_{message.role.upper()}"),
        content=map(_part, message.content),
        name=message.name,
        tool_calls=[message_pb2.ToolCall(**asdict(call)) for call in message.tool_calls],
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning,
    )


def _part(part: Part) -> message_pb2.Part:
    if isinstance(part, str):
        return message_pb2.Part(text=part)
    assert not isinstance(part, Recording), "a turn keeps only the transcript"
    detail = message_pb2.ImageDetail.Value(f"IMAGE_DETAIL_{part.detail.upper()}")
    if isinstance(part, Picture):
        return message_pb2.Part(image=message_pb2.Image(data=part.data, detail=detail, pages=part.pages))
    document = message_pb2.Document(data=part.data, detail=detail, pages=part.pages, name=part.name)
    return message_pb2.Part(document=document)
