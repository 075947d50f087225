"""The routes under /v1."""

import re
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap.v1.status_pb2 import Model
from vinotap_gateway.core.bodies import documented, read_request, read_task
from vinotap_gateway.core.context import client_of, model_of, options_of, timeout_of
from vinotap_gateway.core.errors import Json, in_terms_of
from vinotap_gateway.core.forms import MULTIPART, read_form
from vinotap_gateway.core.replies import describe_model
from vinotap_gateway.core.streams import SSE, Stream
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.openai.choices import Chat, ChoiceShape, Completion
from vinotap_gateway.dialects.openai.embeddings import EmbeddingBody
from vinotap_gateway.dialects.openai.events import reply_chunks, whole_reply
from vinotap_gateway.dialects.openai.requests import ChatBody, CompletionBody, GenerationBody
from vinotap_gateway.dialects.openai.transcripts import AudioForm, transcript_chunks, whole_transcript

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    """Answers a chat, which may hold images, documents and speech."""
    body, message = await read_request(request, ChatBody, ChatBody.to_proto)
    return await _generate(request, body, message, Chat(body.logprobs or body.traced))


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    """Continues raw text or token ids."""
    body, message = await read_request(request, CompletionBody, CompletionBody.to_proto)
    return await _generate(request, body, message, Completion(body.logprobs is not None or body.traced))


@router.post("/embeddings", openapi_extra=documented(EmbeddingBody))
async def embeddings(request: Request) -> Response:
    """Turns texts or token ids into vectors."""
    with in_terms_of(names := {"inputs": "input"}):
        body, message = await read_task(request, EmbeddingBody, EmbeddingBody.to_proto)
        names |= {} if body.prompt_name else {"prompt_name": "input_type"}
        answer = await client_of(request).embed(message, timeout=timeout_of(request))
    return await whole(lambda: body.reply(answer), answer.ByteSize())


@router.post("/audio/transcriptions", openapi_extra=documented(AudioForm, MULTIPART))
async def transcriptions(request: Request) -> Response:
    """Writes down a recording's speech."""
    return await _transcribe(request, translate=False)


@router.post("/audio/translations", openapi_extra=documented(AudioForm, MULTIPART))
async def translations(request: Request) -> Response:
    """Writes down a recording's speech in English."""
    return await _transcribe(request, translate=True)


@router.get("/models")
async def list_models(request: Request) -> Response:
    """Lists every model, loaded or not, and its suffixed names such as `name:entropy`."""
    listed = [_described(model, request) for model in await client_of(request).models()]
    return JSONResponse({"object": "list", "data": listed, "has_more": False})


@router.get("/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """Describes the model that a request with this name would get."""
    name = re.sub("^/+v1/+models/", "", request.state.path_as_sent)  # a folder's slashes are part of its name
    return JSONResponse(_described(await model_of(request, name), request))


def _described(model: Model, request: Request) -> Json:
    """Anthropic's API has the same two routes, with other fields."""
    if "anthropic-version" not in request.headers:
        return describe_model(model)
    return describe_model(model) | {
        "type": "model",
        "display_name": model.id,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.context_length or None,
    }


async def _generate(request: Request, body: GenerationBody, message: GenerateRequest, shape: ChoiceShape) -> Response:
    client = client_of(request)
    if not body.stream:
        reply = await client.generate_unary(message, affinity=body.prompt_cache_key)
        return await whole(lambda: whole_reply(reply, shape), reply.ByteSize(), can_stream=True)
    events = client.generate(message, affinity=body.prompt_cache_key)
    return Stream(reply_chunks(events, shape, body.stream_options), SSE, options_of(request).keep_alive)


async def _transcribe(request: Request, translate: bool) -> Response:
    form, message = await read_form(request, AudioForm, AudioForm.to_proto)
    message.translate = translate
    events = client_of(request).transcribe(message, timeout=timeout_of(request))
    if form.stream:
        return Stream(transcript_chunks(events), SSE, options_of(request).keep_alive)
    return await whole_transcript(events, form, translate)
