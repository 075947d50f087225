"""Opens a Whisper model, and runs it on one window at a time."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.media.audio import Samples
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.opening import Opened, open_runner
from vinotap_service.models.speech.decoder import (
    DECODER_GRAPH,
    WITH_PAST_GRAPH,
    Decoder,
    StatefulDecoder,
    StatelessDecoder,
)
from vinotap_service.models.speech.encoder import ENCODER_GRAPH, Encoder
from vinotap_service.models.speech.features import LogMel
from vinotap_service.models.speech.native_decoder import NativeDecoder
from vinotap_service.models.speech.sample import sample_speech
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report

log = logging.getLogger(__name__)

_SAMPLE_WORDS = range(1000, 1032)  # tokens of text in every Whisper's vocabulary


class WhisperRunner:
    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        self.context_length: int = folder.config["max_target_positions"]
        self._sample_tokens = sample_tokens(folder)
        self._features = LogMel(folder.config["num_mel_bins"])
        self._encoder = Encoder(folder, compiler)
        self._decoder: Decoder
        if compiler.kernels:
            self._decoder = NativeDecoder(folder, compiler, self._encoder.states)
        elif (folder.path / WITH_PAST_GRAPH).exists():
            self._decoder = StatelessDecoder(compiler, self._encoder.states)
        else:
            self._decoder = StatefulDecoder(compiler, self._encoder.states)

    def listen(self, samples: Samples) -> Iterator[None]:
        yield from self._encoder.run(self._features(samples))
        yield from self._decoder.attend()

    def feed(self, tokens: list[int], position: int) -> Floats:
        return self._decoder.feed(tokens, position)

    def run_sample(self) -> Floats:
        """The logits after the second of `sample_tokens` and each later one, less their mean, which means nothing."""
        list(self.listen(sample_speech()))
        rows = [self.feed(self._sample_tokens[:2], 0).copy()]
        rows += [self.feed([token], position).copy() for position, token in enumerate(self._sample_tokens[2:], 2)]
        logits: Floats = np.stack(rows) - np.mean(rows, axis=1, keepdims=True)
        return logits


def sample_tokens(folder: ModelFolder) -> list[int]:
    return [folder.config["decoder_start_token_id"], *_SAMPLE_WORDS]


def open_whisper(folder: ModelFolder, options: ModelOptions, report: Report) -> Opened[WhisperRunner]:
    advice = "export it with the task automatic-speech-recognition-with-past, or give its checkpoint"
    for name in (ENCODER_GRAPH, DECODER_GRAPH):
        if not (folder.path / name).exists():
            raise StartupError(f"{folder.name} has no {name}; {advice}.")
    if (
        not (folder.path / WITH_PAST_GRAPH).exists()
        and b'"ReadValue"' not in (folder.path / DECODER_GRAPH).read_bytes()
    ):
        raise StartupError(f"{folder.name} was exported without a KV cache; {advice}.")
    if not installation.has_extra("audio"):
        log.warning("%s can decode no recording until you install %s", folder.name, installation.advice("audio"))
    build = partial(WhisperRunner, folder)
    return open_runner(folder, options, report, build, "speech", folder.config["max_target_positions"])
