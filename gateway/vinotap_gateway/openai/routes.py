"""The routes under /v1."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap.v1 import status_pb2
from vinotap_gateway.bodies import documented, read_body
from vinotap_gateway.context import client_of, model_of, options_of, with_budget
from vinotap_gateway.openai.choices import Chat, Completion, Dialect
from vinotap_gateway.openai.replies import reply_chunks, whole_reply
from vinotap_gateway.openai.requests import ChatBody, CompletionBody, GenerationBody
from vinotap_gateway.streams import SSE, Json, Stream

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    """Answers a chat, which may hold pictures."""
    body = await read_body(request, ChatBody)
    return await _generate(request, body, Chat(body.logprobs or body.traced))


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    """Continues raw text or token ids."""
    body = await read_body(request, CompletionBody)
    return await _generate(request, body, Completion(body.logprobs is not None or body.traced))


@router.get("/models")
async def list_models(request: Request) -> Response:
    """Lists the model that is served, and its variants."""
    return JSONResponse(
        {"object": "list", "data": [describe_model(model) for model in await client_of(request).models()]}
    )


@router.get("/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """Describes the model that a request with this name would get."""
    return JSONResponse(describe_model(await model_of(request, name)))


async def _generate(request: Request, body: GenerationBody, dialect: Dialect) -> Response:
    client, message = client_of(request), with_budget(body.to_proto(), request)
    if not body.stream:
        return JSONResponse(whole_reply(await client.generate_unary(message, affinity=body.prompt_cache_key), dialect))
    events = client.generate(message, affinity=body.prompt_cache_key)
    return Stream(reply_chunks(events, dialect, body.stream_options), SSE, options_of(request).keep_alive)


def describe_model(model: status_pb2.Model) -> Json:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "vinotap",
        "context_length": model.context_length,
    }
