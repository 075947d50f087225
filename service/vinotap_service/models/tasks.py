"""Tells what a model is for, from its files."""

import enum

from vinotap_service.models.store.folder import ModelFolder


class Task(enum.Enum):
    """Mirrors Task in status.proto. Each value completes "This model can ..."."""

    GENERATE = "generate text"
    EMBED = "embed text"
    RERANK = "rerank documents"
    TRANSCRIBE = "transcribe speech"


def task_of(folder: ModelFolder) -> Task:
    """A model that is none of these counts as a generator, and `family_of` refuses it."""
    if folder.model_type == "whisper":
        return Task.TRANSCRIBE
    is_cross_encoder = folder.read_json("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    has_modules = (folder.path / "modules.json").exists()
    if is_cross_encoder or (folder.has_architecture("ForSequenceClassification") and not has_modules):
        return Task.RERANK
    is_headless = folder.has_architecture("Model", "ForMaskedLM") and not folder.has_architecture("LMHeadModel")
    return Task.EMBED if has_modules or (is_headless and "vision_config" not in folder.config) else Task.GENERATE
