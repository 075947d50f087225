"""The routes under /api."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

import vinotap
from vinotap_gateway.bodies import documented, read_body
from vinotap_gateway.context import client_of, model_of, options_of, with_budget
from vinotap_gateway.ollama import models, replies
from vinotap_gateway.ollama.requests import OllamaBody, OllamaChatBody, OllamaGenerateBody
from vinotap_gateway.streams import JSON_LINES, Stream

router = APIRouter(prefix="/api", tags=["Ollama"])


@router.post("/chat", openapi_extra=documented(OllamaChatBody))
async def chat(request: Request) -> Response:
    """Answers a chat."""
    return await _generate(request, await read_body(request, OllamaChatBody), replies.as_message)


@router.post("/generate", openapi_extra=documented(OllamaGenerateBody))
async def generate(request: Request) -> Response:
    """Answers one prompt, which the chat template renders unless `raw` is set."""
    return await _generate(request, await read_body(request, OllamaGenerateBody), replies.as_response)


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


async def _generate(request: Request, body: OllamaBody, shape: replies.Shape) -> Response:
    client, message = client_of(request), with_budget(body.to_proto(), request)
    if not (message.messages or message.prompt):
        return JSONResponse(replies.loaded((await model_of(request)).id, shape))
    if not body.stream:
        return JSONResponse(replies.whole_reply(await client.generate_unary(message), shape))
    return Stream(replies.reply_lines(client.generate(message), shape), JSON_LINES, options_of(request).keep_alive)
