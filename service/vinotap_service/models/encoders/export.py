"""Exports an embedding model or a cross-encoder. It needs torch, so only the converter runs it."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino as ov

from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.runner import GRAPH, padded_inputs, sample_texts
from vinotap_service.models.runtime.graph import Inputs
from vinotap_service.models.store.export import copy_small_files, export, store_graph, trace
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task, task_of
from vinotap_service.models.verification.sample import EXACT

_TOLERANCE = 0.03  # relative; it allows for weights that were rounded from 32 bits to 16


def export_encoder(
    source: ModelFolder, target: Path, scratch: Path, weights: str, stage: Callable[[str], None]
) -> None:
    scores = task_of(source) is Task.RERANK
    if not scores and _is_causal(source):
        return export(_with_tied_head(source, scratch / "checkpoint"), target, scratch, weights, stage)
    config = source.text_config
    texts = sample_texts(config.get("vocab_size", 1000), config.get("max_position_embeddings", 512) - 2)
    inputs = padded_inputs(texts, config.get("pad_token_id") or 0)
    stage("computing reference answers")
    expected = _reference(source, inputs, scores)
    stage("tracing the model")
    trace(source, scratch, "text-classification" if scores else "feature-extraction")
    copy_small_files(source, target, scratch)
    stage("checking the export")
    compiled = ov.Core().compile_model(scratch / GRAPH, "CPU", EXACT)
    results = compiled({port: inputs[port.get_any_name()] for port in compiled.inputs})[0]
    errors, sizes = (one if scores else one[inputs["attention_mask"] > 0] for one in (results - expected, expected))
    if not (error := np.linalg.norm(errors) / max(float(np.linalg.norm(sizes)), 1)) <= _TOLERANCE:
        raise StartupError(
            f"The OpenVINO export of {source.name} ({source.model_type}) is wrong: its results differ from "
            f"transformers' by {error:.0%}; choose another model."
        )
    return store_graph(scratch / GRAPH, target, weights, stage)


def _is_causal(source: ModelFolder) -> bool:
    """BERT's kin can be built as decoders too, and some decoders were retrained to look both ways."""
    from transformers.models.auto import modeling_auto as kinds

    config = source.text_config
    is_decoder = (
        source.model_type in kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    is_changed = config.get("use_bidirectional_attention") or config.get("is_causal") is False or "auto_map" in config
    return is_decoder and not is_changed and "vision_config" not in config


def _with_tied_head(source: ModelFolder, path: Path) -> ModelFolder:
    """It is exported as a language model, whose head it may lack. A tied head takes no room, and is never run."""
    path.mkdir()
    for file in source.path.iterdir():
        if file.name != "config.json":
            (path / file.name).symlink_to(file)
    (path / "config.json").write_text(json.dumps({**source.config, "tie_word_embeddings": True, "use_cache": True}))
    return ModelFolder(path, source.name, source.trusted)


def _reference(source: ModelFolder, inputs: Inputs, scores: bool) -> Floats:
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if scores else AutoModel
    model = kind.from_pretrained(source.path, dtype=torch.float32, trust_remote_code=source.trusted)
    with torch.no_grad():
        results: Floats = model(**{name: torch.tensor(inputs[name]) for name in ("input_ids", "attention_mask")})[
            0
        ].numpy()
    return results
