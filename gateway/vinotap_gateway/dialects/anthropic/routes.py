"""The routes under /v1/messages."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from vinotap.metadata import REQUEST_ID
from vinotap.v1.generation_pb2 import TokenizeRequest
from vinotap_gateway.core.bodies import documented, read_request
from vinotap_gateway.core.context import client_of, options_of
from vinotap_gateway.core.streams import Stream
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.anthropic.errors import in_callers_terms
from vinotap_gateway.dialects.anthropic.events import FRAMING, reply_events, whole_reply
from vinotap_gateway.dialects.anthropic.requests import MessagesBody


class _Route(APIRoute):
    """Repeats X-Request-Id in the header where Anthropic's clients look for it."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_id(message: Message) -> None:
            if "status" in message:
                request_id = scope["state"]["metadata"][REQUEST_ID]
                message["headers"] = [*message["headers"], (b"request-id", request_id.encode())]
            await send(message)

        await super().handle(scope, receive, with_id)


router = APIRouter(prefix="/v1/messages", tags=["Anthropic"], route_class=_Route)


@router.post("", openapi_extra=documented(MessagesBody))
async def messages(request: Request) -> Response:
    """Answers a chat, which may hold images and documents."""
    client, (body, message) = client_of(request), await read_request(request, MessagesBody, MessagesBody.to_proto)
    if body.stream:
        events = client.generate(message, affinity=body.metadata.user_id)
        return Stream(reply_events(events, body, message), FRAMING, options_of(request).keep_alive)
    with in_callers_terms(body.places):
        reply = await client.generate_unary(message, affinity=body.metadata.user_id)
    return await whole(lambda: whole_reply(reply, body, message), reply.ByteSize(), can_stream=True)


@router.post("/count_tokens", openapi_extra=documented(MessagesBody))
async def count_tokens(request: Request) -> Response:
    """Counts the tokens of the prompt that /v1/messages would make of the same request."""
    body, message = await read_request(request, MessagesBody, MessagesBody.to_proto)
    shared = set(TokenizeRequest.DESCRIPTOR.fields_by_name) - {"messages"}
    options: dict[str, Any] = {field.name: value for field, value in message.ListFields() if field.name in shared}
    with in_callers_terms(body.places):
        tokens = await client_of(request).tokenize(message.messages, **options)
    return JSONResponse({"input_tokens": len(tokens)})
