"""Writes a GGUF model as a checkpoint: first its small files, which is quick, and then its weights."""

import json
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from vinotap_service.errors import StartupError, gist
from vinotap_service.models.store.folder import TOOL_TEMPLATE
from vinotap_service.models.store.gguf.config import ROPE_DIVISORS, config_of
from vinotap_service.models.store.gguf.reader import GgufModel
from vinotap_service.models.store.gguf.tokenizer import end_tokens, special_tokens, tokenizer_of

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_PAIRED_ROPE = ("llama", "granite", "smollm3")  # llama.cpp rotates adjacent pairs of these, and transformers halves


def write_small_files(model: GgufModel, folder: Path) -> None:
    config = config_of(model)
    try:
        tokenizer = tokenizer_of(model)
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise model.unsupported(f"a faulty tokenizer ({gist(error)})") from error
    sampling = {name: model.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    files = {
        "config.json": json.dumps(config),
        "generation_config.json": json.dumps(
            {"eos_token_id": end_tokens(model), **sampling, **({"do_sample": True} if sampling else {})}
        ),
        "tokenizer.json": tokenizer.to_str(),
        # This class takes tokenizer.json as it is. A model's own class would put in its own pre-tokenizer.
        "tokenizer_config.json": json.dumps({"tokenizer_class": "TokenizersBackend", **special_tokens(model)}),
        "chat_template.jinja": model.metadata.get("tokenizer.chat_template"),
        TOOL_TEMPLATE: model.metadata.get("tokenizer.chat_template.tool_use"),
        "LICENSE": str(model.metadata.get("general.license.name") or model.metadata.get("general.license", "")),
    }
    for name, text in files.items():
        if text:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


def write_weights(model: GgufModel, folder: Path) -> None:
    """Needs torch, and the small files in `folder`. Every tensor must have a place, and every place a tensor."""
    import torch
    from huggingface_hub import save_torch_state_dict
    from transformers import AutoConfig, AutoModelForCausalLM

    config, architecture = AutoConfig.from_pretrained(folder), model.metadata["general.architecture"]
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(one.shape) for name, one in skeleton.named_parameters()}  # a tied one is listed once
    [code] = [code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    sources = {name: _sources(name, names, model) for name in shapes}
    needed = {source for some in sources.values() for source in some}
    if absent := sorted(needed - model.tensors.keys()):
        raise model.unsupported(f"a layout without the tensor {absent[0]}")
    if extra := sorted(model.tensors.keys() - needed - {ROPE_DIVISORS}):
        raise model.unsupported(f"the tensor {extra[0]}")
    weights = {}
    for name, shape in shapes.items():
        parts = [model.tensors[source].dequantize() for source in sources[name]]
        weight = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        if weight.squeeze().shape != tuple(length for length in shape if length != 1):
            raise model.unsupported(f"{sources[name][0]} in the shape {weight.shape} instead of {shape}")
        weight = _as_in_transformers(architecture, name, weight.reshape(shape), config.head_dim)
        weights[name] = torch.from_numpy(weight).half()
    save_torch_state_dict(weights, folder)


def _sources(name: str, names: gguf.TensorNameMap, model: GgufModel) -> list[str]:
    """The tensors that make up a parameter. transformers joins the experts' gate and up projections."""
    stem, _, suffix = (name if name.endswith((".weight", ".bias")) else f"{name}.weight").rpartition(".")
    source = f"{names.get_name(stem) or stem}.{suffix}"
    if source not in model.tensors and stem.endswith("experts.gate_up_proj"):
        return [f"{names.get_name(stem.replace('gate_up', half))}.{suffix}" for half in ("gate", "up")]
    return [source]


def _as_in_transformers(
    architecture: str, name: str, weight: NDArray[np.float32], head_dim: int
) -> NDArray[np.float32]:
    if architecture in _PAIRED_ROPE and name.split(".")[-2] in ("q_proj", "k_proj"):
        return weight.reshape(-1, head_dim // 2, 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return weight - 1  # Gemma's norms multiply by 1 + weight, and GGUF stores that sum
    return weight
