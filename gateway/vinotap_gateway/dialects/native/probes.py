"""The routes by which agents ask llama.cpp and LM Studio about their model."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap.v1.status_pb2 import Model
from vinotap_gateway.core.context import client_of, model_of
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import describe_model, parameter_size

router = APIRouter(tags=["probes"])


@router.get("/v1/props")
@router.get("/props")
async def props(request: Request) -> Response:
    """The model, in llama.cpp's terms."""
    model, status = await model_of(request), await client_of(request).status()
    return JSONResponse(
        {
            "model_alias": model.id,
            "model_path": model.id,
            "default_generation_settings": {"n_ctx": model.context_length},
            "total_slots": status.load.max_requests if model.engine == "paged" else 1,
            "modalities": {"vision": model.vision, "audio": False},
            "chat_template": model.chat_template,
            "chat_template_caps": {"supports_tools": model.tools, "supports_thinking": model.thinking},
            "build_info": f"vinotap {status.version}",
        }
    )


@router.get("/api/v1/models")
async def models(request: Request) -> Response:
    """The model in LM Studio's terms and in OpenAI's, since agents take this route for either."""
    served = await client_of(request).models()
    body = {"object": "list", "data": list(map(describe_model, served)), "models": list(map(_as_lm_studio, served))}
    return JSONResponse(body)


def _as_lm_studio(model: Model) -> Json:
    bits = re.search(r"\d+", model.weights)
    reasoning = {"reasoning": {"allowed_options": ["off", "on", "low", "medium", "high"]}} if model.thinking else {}
    return {
        "type": "llm",
        "key": model.id,
        "display_name": model.id,
        "architecture": model.family,
        "format": "openvino",
        "quantization": {"name": model.weights.upper(), "bits_per_weight": int(bits[0]) if bits else None},
        "size_bytes": model.size_bytes,
        "params_string": parameter_size(model),
        "max_context_length": model.context_length,
        "loaded_instances": [{"id": model.id, "config": {"context_length": model.context_length}}],
        "capabilities": {"vision": model.vision, "trained_for_tool_use": model.tools, **reasoning},
    }
