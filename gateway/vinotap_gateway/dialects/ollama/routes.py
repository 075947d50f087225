"""The routes under /api."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

import vinotap
from vinotap_gateway.core.bodies import documented, read_request
from vinotap_gateway.core.context import client_of, model_of, options_of
from vinotap_gateway.core.streams import Stream
from vinotap_gateway.dialects.ollama import events, models
from vinotap_gateway.dialects.ollama.requests import OllamaBody, OllamaChatBody, OllamaGenerateBody

router = APIRouter(prefix="/api", tags=["Ollama"])


@router.post("/chat", openapi_extra=documented(OllamaChatBody))
async def chat(request: Request) -> Response:
    """Answers a chat."""
    return await _generate(request, OllamaChatBody, events.as_message)


@router.post("/generate", openapi_extra=documented(OllamaGenerateBody))
async def generate(request: Request) -> Response:
    """Answers one prompt, which the chat template renders unless `raw` is set."""
    return await _generate(request, OllamaGenerateBody, events.as_response)


@router.get("/tags")
async def tags(request: Request) -> Response:
    """Lists the model that is served, and its variants."""
    return JSONResponse({"models": [models.as_tag(model) for model in await client_of(request).models()]})


@router.get("/ps")
async def running(request: Request) -> Response:
    """Lists the model that is served, which is never unloaded."""
    return JSONResponse({"models": [models.as_running(await model_of(request))]})


@router.post("/show")
async def show(request: Request) -> Response:
    """Describes the model, whatever name is asked for."""
    return JSONResponse(models.as_shown(await model_of(request)))


@router.get("/version")
async def version() -> Response:
    """The gateway's release."""
    return JSONResponse({"version": vinotap.__version__})


async def _generate(request: Request, kind: type[OllamaBody], shape: events.Shape) -> Response:
    client, (body, message) = client_of(request), await read_request(request, kind, kind.to_proto)
    if not (message.messages or message.prompt):
        return JSONResponse(events.loaded((await model_of(request)).id, shape))
    if not body.stream:
        return JSONResponse(events.whole_reply(await client.generate_unary(message), shape))
    return Stream(
        events.reply_lines(client.generate(message), shape), events.JSON_LINES, options_of(request).keep_alive
    )
