"""The routes under /v1."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway.core.bodies import documented, read_request
from vinotap_gateway.core.context import client_of, model_of, options_of
from vinotap_gateway.core.replies import describe_model
from vinotap_gateway.core.streams import SSE, Stream
from vinotap_gateway.dialects.openai.choices import Chat, ChoiceShape, Completion
from vinotap_gateway.dialects.openai.events import reply_chunks, whole_reply
from vinotap_gateway.dialects.openai.requests import ChatBody, CompletionBody, GenerationBody

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    """Answers a chat, which may hold images."""
    body, message = await read_request(request, ChatBody, ChatBody.to_proto)
    return await _generate(request, body, message, Chat(body.logprobs or body.traced))


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    """Continues raw text or token ids."""
    body, message = await read_request(request, CompletionBody, CompletionBody.to_proto)
    return await _generate(request, body, message, Completion(body.logprobs is not None or body.traced))


@router.get("/models")
async def list_models(request: Request) -> Response:
    """Lists every model, loaded or not, and its suffixed names such as `name:entropy`."""
    return JSONResponse({"object": "list", "data": list(map(describe_model, await client_of(request).models()))})


@router.get("/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """Describes the model that a request with this name would get."""
    return JSONResponse(describe_model(await model_of(request, name)))


async def _generate(request: Request, body: GenerationBody, message: GenerateRequest, shape: ChoiceShape) -> Response:
    client = client_of(request)
    if not body.stream:
        return JSONResponse(whole_reply(await client.generate_unary(message, affinity=body.prompt_cache_key), shape))
    events = client.generate(message, affinity=body.prompt_cache_key)
    return Stream(reply_chunks(events, shape, body.stream_options), SSE, options_of(request).keep_alive)
