"""The routes by which agents ask llama.cpp and LM Studio about their model."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap import names
from vinotap.v1.status_pb2 import TASK_GENERATE, TASK_TRANSCRIBE, Model
from vinotap_gateway.core.context import client_of, model_of
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import describe_model, parameter_size

router = APIRouter(tags=["probes"])

_LM_STUDIO_TYPES = {"generate": "llm", "embed": "embedding"}


@router.get("/v1/props")
@router.get("/props")
async def props(request: Request, model: str = "") -> Response:
    """A model in llama.cpp's terms. One that has never been loaded is loaded first."""
    card, status = await model_of(request, model, load=True), await client_of(request).status()
    hears = any(one.model.task == TASK_TRANSCRIBE for one in status.models)  # a chat gets speech as its transcript
    return JSONResponse(
        {
            "model_alias": card.id,
            "model_path": card.id,
            "default_generation_settings": {"n_ctx": card.context_length},
            "total_slots": status.load.max_requests if card.engine == "paged" else 1,
            "modalities": {"vision": card.vision, "audio": hears and card.task == TASK_GENERATE},
            "chat_template": card.chat_template,
            "chat_template_caps": {"supports_tools": card.tools, "supports_thinking": card.thinking},
            "build_info": f"vinotap {status.version}",
        }
    )


@router.get("/api/v1/models")
async def models(request: Request) -> Response:
    """The models in LM Studio's terms and in OpenAI's, since agents take this route for either."""
    listed, served = await client_of(request).models(), await client_of(request).served_models()
    models = [_as_lm_studio(model, names.is_loaded(names.find(model.id, served))) for model in listed]
    return JSONResponse({"object": "list", "data": list(map(describe_model, listed)), "models": models})


def _as_lm_studio(model: Model, is_loaded: bool) -> Json:
    bits = re.search(r"\d+", model.weights)
    reasoning = {"reasoning": {"allowed_options": ["off", "on", "low", "medium", "high"]}} if model.thinking else {}
    return {
        "type": _LM_STUDIO_TYPES.get(task := names.task_name(model) or "generate", task),
        "key": model.id,
        "display_name": model.id,
        "architecture": model.family,
        "format": "openvino",
        "quantization": {"name": model.weights.upper(), "bits_per_weight": int(bits[0]) if bits else None},
        "size_bytes": model.size_bytes,
        "params_string": parameter_size(model),
        "max_context_length": model.context_length or None,
        "loaded_instances": [{"id": model.id, "config": {"context_length": model.context_length}}] * is_loaded,
        "capabilities": {"vision": model.vision, "trained_for_tool_use": model.tools, **reasoning},
    }
