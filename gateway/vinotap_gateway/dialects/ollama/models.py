"""A model, as Ollama describes one."""

from datetime import UTC, datetime

from vinotap import names
from vinotap.v1.status_pb2 import HostedModel, Model
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import parameter_size

_NEVER = "9999-12-31T00:00:00Z"
# Ollama has words for the first two only.
_TASKS = {"generate": "completion", "embed": "embedding", "rerank": "reranking", "transcribe": "transcription"}
# Continue fills in the middle only if it finds ".Suffix" in the template. A Jinja comment leaves the template valid.
_SUFFIX_NOTE = "{# .Suffix: this model can fill in the middle. #}"


def as_tag(model: Model) -> Json:
    return {"name": model.id, "model": model.id, "size": model.size_bytes, "digest": model.digest, **_common(model)}


def as_running(hosted: HostedModel) -> Json:
    model, expiry = hosted.model, hosted.expires_at.ToJsonString() if hosted.HasField("expires_at") else _NEVER
    in_vram = 0 if model.device == "CPU" else model.size_bytes
    return {**as_tag(model), "expires_at": expiry, "size_vram": in_vram, "context_length": model.context_length}


def as_shown(model: Model) -> Json:
    template, parameters = model.chat_template + _SUFFIX_NOTE * model.infill, f"num_ctx {model.context_length}"
    texts = (f'{name} """{text}"""' for name, text in (("TEMPLATE", template), ("LICENSE", model.license)) if text)
    return {
        **_common(model),
        "license": model.license,
        "modelfile": "\n".join([f"FROM {model.id}", f"PARAMETER {parameters}", *texts, ""]),
        "template": template,
        "parameters": parameters,
        "model_info": {
            "general.architecture": model.family,
            "general.basename": model.id.rstrip("/").rpartition("/")[2],  # Copilot's name for it
            "general.parameter_count": model.parameters,
            f"{model.family}.context_length": model.context_length,
            **({f"{model.family}.embedding_length": model.dimensions} if model.dimensions else {}),
        },
    }


def _common(model: Model) -> Json:
    details = {
        "parent_model": "",
        "format": "openvino",
        "family": model.family,
        "families": [model.family],
        "parameter_size": parameter_size(model),
        "quantization_level": model.weights.upper(),
    }
    modified_at = datetime.fromtimestamp(model.created, UTC).isoformat()
    return {"modified_at": modified_at, "details": details, "capabilities": _capabilities(model)}


def _capabilities(model: Model) -> list[str]:
    """Empty until the model's files have been read."""
    task = [_TASKS[name]] if (name := names.task_name(model)) else []
    able = {"vision": model.vision, "tools": model.tools, "thinking": model.thinking, "insert": model.infill}
    return task + [name for name, has in able.items() if has]
