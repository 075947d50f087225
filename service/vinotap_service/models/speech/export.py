"""Exports Whisper to OpenVINO IR, and compares the export with transformers in float32. Only the converter runs it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov

from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.media.audio import RATE
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.speech.runner import WhisperRunner, sample_tokens
from vinotap_service.models.speech.sample import sample_speech
from vinotap_service.models.store import wholeness
from vinotap_service.models.store.export import copy_small_files, store_graph, trace
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.verification.sample import EXACT, difference
from vinotap_service.resources import MIB

_TOLERANCE = 0.05  # of the logits' spread. It allows for weights that were rounded from 32 bits to 16


def export_whisper(
    source: ModelFolder, target: Path, scratch: Path, weights: str, stage: Callable[[str], None]
) -> None:
    expected = None
    if (needed := 6 * wholeness.count_parameters(source) + 1024 * MIB) < resources.available_memory():
        stage("computing reference answers")
        expected = reference_logits(source)  # first, since the exporter patches transformers
    else:
        stage(f"the export will not be compared with transformers, which takes {needed / 1024 / MIB:.1f} GiB of memory")
    stage("tracing the model")
    trace(source, scratch, "automatic-speech-recognition-with-past")
    copy_small_files(source, target, scratch)
    if expected is not None:
        stage("checking the export")
        require_agreement(ModelFolder(scratch, source.name), expected)
    for graph in sorted(scratch.glob("openvino_*model.xml")):
        store_graph(graph, target, weights, stage)


def reference_logits(source: ModelFolder) -> Floats:
    """What `WhisperRunner.run_sample` should give. The features are transformers' own, so ours are checked too."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    extractor = WhisperFeatureExtractor(feature_size=source.config.get("num_mel_bins", 80))
    features = extractor(sample_speech() / np.float32(32768), sampling_rate=RATE, return_tensors="pt").input_features
    model = WhisperForConditionalGeneration.from_pretrained(source.path, dtype=torch.float32)
    with torch.no_grad():
        rows = model(features, decoder_input_ids=torch.tensor([sample_tokens(source)])).logits[0, 1:].numpy()
    logits: Floats = rows - rows.mean(axis=1, keepdims=True)
    return logits


def require_agreement(export: ModelFolder, expected: Floats) -> None:
    compiler = Compiler(ov.Core(), export.path, "CPU", replace(ModelOptions(""), ov_config=EXACT), cached=False)
    if (error := difference(WhisperRunner(export, compiler).run_sample(), expected)) > _TOLERANCE:
        raise StartupError(
            f"The OpenVINO export of {export.name} (whisper) is wrong: its logits differ from transformers' by "
            f"{error:.2g} of their spread; choose another model."
        )
