"""The routes under /v1/responses."""

import hashlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from vinotap import VinotapError
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import ROLE_USER
from vinotap_gateway.core.accounts import ACCOUNT, offload_if_large
from vinotap_gateway.core.bodies import documented, read_body, require_limits
from vinotap_gateway.core.context import client_of, options_of, with_budget
from vinotap_gateway.core.errors import ApiError, Json, as_api_error
from vinotap_gateway.core.streams import NAMED_EVENT, SSE, Stream
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.responses import ids, storage
from vinotap_gateway.dialects.responses.events import ResponseBuilder
from vinotap_gateway.dialects.responses.requests import ResponseBody

router = APIRouter(prefix="/v1/responses", tags=["OpenAI"])

# The service's names for fields, and this API's. Messages are not items one to one, so their indexes are left out.
_PARAMS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "output_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "response_id": "previous_response_id",
}


@router.post("", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    """Answers a chat, which may hold images, documents and speech, and go on from a stored response."""
    body = await read_body(request, ResponseBody)
    await offload_if_large(body.check)
    try:
        return await _respond(request, body)
    except VinotapError as error:
        raise _in_our_terms(error) from None


@router.get("/{response_id}")
async def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
    """Returns a stored response."""
    if stream:
        raise ApiError(400, "unsupported", "A stored response cannot be streamed by this server.", "stream")
    stored = await client_of(request).response(response_id)
    ACCOUNT.get().hold_parsed(stored.ByteSize())
    return await whole(lambda: storage.unpack(stored), 0)


@router.delete("/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Deletes a stored response. No later one of its chain can be continued then."""
    if not await client_of(request).delete_response(response_id):
        raise ApiError(404, "not_found", f"No response {response_id[:80]!r} is stored.", "response_id")
    return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items")
async def list_input_items(
    request: Request,
    response_id: str,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists all that a stored response was given, the items of the responses before it included."""
    items = (await storage.input_items(client_of(request), response_id))[:: 1 if order == "asc" else -1]
    if after and after not in (known := [item.id for item in items]):
        raise ApiError(400, "invalid_value", "after is not the id of one of this response's input items.", "after")
    rest = items[known.index(after) + 1 :] if after else items
    page = rest[:limit]
    ends = {"first_id": page[0].id if page else "", "last_id": page[-1].id if page else ""}
    data = (item.to_json() for item in page)
    return await whole(lambda: {"object": "list", "data": data, **ends, "has_more": len(rest) > limit}, 0)


@router.post("/{response_id}/cancel", include_in_schema=False)
@router.post("/compact", include_in_schema=False)
@router.post("/input_tokens", include_in_schema=False)
async def refuse(request: Request) -> Response:
    raise ApiError(400, "unsupported", f"{request.scope['route'].path} is not supported by this server.")


async def _respond(request: Request, body: ResponseBody) -> Response:
    client, options, response_id = client_of(request), options_of(request), ids.for_response()
    earlier = await storage.history(client, body.previous_response_id)
    items = await storage.resolved(client, body.input, options.max_request_mb)

    def translate() -> tuple[pb.GenerateRequest, ResponseBuilder]:
        storage.give_ids(items, earlier, response_id)
        if not (message := body.to_proto([*earlier, *items])).messages:
            raise ApiError(400, "invalid_value", "input is empty; send text, or at least one message.", "input")
        require_limits(message, options)
        return message, ResponseBuilder(body, response_id)

    message, builder = await offload_if_large(translate)
    message, affinity = with_budget(message, request), body.prompt_cache_key or _first_question(message)
    save = partial(storage.save, client, builder, items, required=body.store is True)
    if not body.stream:
        reply = await client.generate_unary(message, affinity=affinity)
        account = ACCOUNT.get()
        account.keep(account.memory.size, parsed=reply.ByteSize())
        await offload_if_large(lambda: builder.take_whole(reply))
        # Rendered first, so that a response which is refused for its size is not stored.
        response = builder.response
        rendered = await whole(lambda: response, 0, can_stream=True)
        await save()  # which adds a warning if it cannot store
        return rendered if builder.response is response else await whole(lambda: builder.response, 0)
    framing = replace(SSE, frame=NAMED_EVENT, ending="", failure=builder.failed_event)
    return Stream(_stream(client.generate(message, affinity=affinity), builder, save), framing, options.keep_alive)


async def _stream(
    events: AsyncGenerator[pb.GenerateResponse, None], builder: ResponseBuilder, save: Callable[[], Awaitable[None]]
) -> AsyncGenerator[Json | None, None]:
    began = False
    try:
        async with aclosing(events):
            async for event in events:
                for chunk in builder.take(event):
                    began = True
                    yield chunk
        await save()
    except Exception as error:
        if began:  # Stream sends response.failed after this
            yield builder.error_event(as_api_error(error))
        elif isinstance(error, VinotapError):
            raise _in_our_terms(error) from None
        raise
    yield builder.final_event()


def _first_question(message: pb.GenerateRequest) -> str | None:
    """An affinity key that is the same at every step of a chat, whether or not its history is stored."""
    texts = (part.text for one in message.messages if one.role == ROLE_USER for part in one.content if part.text)
    return next((hashlib.sha256(text[:4096].encode()).hexdigest() for text in texts), None)


def _in_our_terms(error: VinotapError) -> ApiError:
    found, field = as_api_error(error), error.field or ""
    if not (param := _PARAMS.get(re.split(r"\W", field)[0])):
        return found
    message = str(found) if field == "messages" else str(found).replace(field, param, 1)
    return ApiError(found.status, found.code, message, param, found.retry_after)
