"""The routes under /api."""

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from grpc import StatusCode

import vinotap
from vinotap import names
from vinotap.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap.v1.status_pb2 import TASK_EMBED
from vinotap_gateway.core.bodies import documented, read_body, read_request, read_task
from vinotap_gateway.core.context import client_of, model_of, options_of, timeout_of
from vinotap_gateway.core.errors import ApiError, in_terms_of
from vinotap_gateway.core.streams import Stream
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.ollama import events, models
from vinotap_gateway.dialects.ollama.embeddings import EmbedBody, EmbeddingsBody, VectorBody
from vinotap_gateway.dialects.ollama.requests import OllamaBody, OllamaChatBody, OllamaGenerateBody, ShowBody

router = APIRouter(prefix="/api", tags=["Ollama"])

# Clients choose features by it, and Copilot refuses a server below 0.6.4.
_API_VERSION = "0.13.3"


@router.post("/chat", openapi_extra=documented(OllamaChatBody))
async def chat(request: Request) -> Response:
    """Answers a chat."""
    return await _generate(request, OllamaChatBody, events.ChatReply)


@router.post("/generate", openapi_extra=documented(OllamaGenerateBody))
async def generate(request: Request) -> Response:
    """Answers one prompt, which the chat template renders unless `raw` is set."""
    return await _generate(request, OllamaGenerateBody, events.GenerateReply)


@router.post("/embed", openapi_extra=documented(EmbedBody))
async def embed(request: Request) -> Response:
    """Turns texts into vectors of length 1."""
    return await _embed(request, EmbedBody)


@router.post("/embeddings", openapi_extra=documented(EmbeddingsBody))
async def embeddings(request: Request) -> Response:
    """Turns one text into a vector."""
    return await _embed(request, EmbeddingsBody)


@router.head("/tags", include_in_schema=False)
@router.get("/tags")
async def tags(request: Request) -> Response:
    """Lists every model, loaded or not, and its suffixed names such as `name:entropy`."""
    return JSONResponse({"models": [models.as_tag(model) for model in await client_of(request).models()]})


@router.get("/ps")
async def running(request: Request) -> Response:
    """Lists the models that are loaded."""
    await (client := client_of(request)).models()  # a 503 while the service starts
    return JSONResponse({"models": list(map(models.as_running, filter(names.is_loaded, await client.served_models())))})


@router.post("/show", openapi_extra=documented(ShowBody))
async def show(request: Request) -> Response:
    """Describes a model, and loads it first if it has never been loaded."""
    body = await read_body(request, ShowBody, if_empty=b"{}")
    return JSONResponse(models.as_shown(await model_of(request, body.model or body.name, load=True)))


@router.head("/version", include_in_schema=False)
@router.get("/version")
async def version() -> Response:
    """The release of Ollama whose API this follows, and vinotap's own."""
    return JSONResponse({"version": _API_VERSION, "vinotap": vinotap.__version__})


async def _generate(request: Request, kind: type[OllamaBody], shape: type[events.Reply]) -> Response:
    client, (body, message) = client_of(request), await read_request(request, kind, kind.to_proto)
    await _require_keep_alive(client, body, message)
    reply = shape(message, request.state.received_at)
    if not (message.messages or message.HasField("prompt")):
        model = (await model_of(request, message.model)).id
        return JSONResponse(reply.empty(model, await _load_or_unload(client, message)))
    if not body.stream:
        answer = await client.generate_unary(message)
        return await whole(lambda: reply.whole(answer), answer.ByteSize(), can_stream=True)
    return Stream(reply.lines(client.generate(message)), events.JSON_LINES, options_of(request).keep_alive)


async def _embed(request: Request, kind: type[VectorBody]) -> Response:
    with in_terms_of(kind.OUR_NAMES):
        client, (body, message) = client_of(request), await read_task(request, kind, kind.to_proto)
        await _require_keep_alive(client, body, message)
        if message.inputs:
            answer = await client.embed(message, timeout=timeout_of(request))
        else:
            if not message.model and (default := names.default_for(TASK_EMBED, await client.served_models())):
                message.model = default.model.id
            answer = EmbedResponse(model=(await model_of(request, message.model)).id)
            if await _load_or_unload(client, message) == "load":
                answer.timing.load_ms = 1000 * (time.monotonic() - request.state.received_at)
    return await whole(lambda: body.reply(answer, time.monotonic() - request.state.received_at), answer.ByteSize())


async def _require_keep_alive(
    client: vinotap.AsyncClient, body: OllamaBody | VectorBody, message: GenerateRequest | EmbedRequest
) -> None:
    is_unreadable = body.keep_alive is not None and not message.HasField("keep_alive_seconds")
    if is_unreadable and names.are_several(await client.served_models()):  # with one model it would not be heeded
        raise ApiError(400, "invalid_value", 'keep_alive must be a number of seconds or a duration such as "5m".')


async def _load_or_unload(client: vinotap.AsyncClient, message: GenerateRequest | EmbedRequest) -> str:
    """Obeys a request that has no input, and returns its `done_reason`."""
    keep_alive = message.keep_alive_seconds if message.HasField("keep_alive_seconds") else None
    try:
        if keep_alive == 0 and names.are_several(await client.served_models()):
            await client.unload_model(message.model)
            return "unload"
        await client.load_model(message.model, keep_alive)
    except vinotap.VinotapError as error:  # front ends send these unasked, so a refusal must not break them
        if error.code not in (StatusCode.PERMISSION_DENIED, StatusCode.UNIMPLEMENTED):
            raise
    return "load"
