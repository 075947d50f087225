"""Whisper's decoder as optimum-intel exports it, on OpenVINO's kernels and any device."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import openvino as ov

from vinotap_service.engine.logprobs import Floats
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.inference import run

DECODER_GRAPH = "openvino_decoder_model.xml"
WITH_PAST_GRAPH = "openvino_decoder_with_past_model.xml"


class Decoder(Protocol):
    """It is built on the tensor that the encoder writes."""

    def attend(self) -> Iterator[None]:
        """Takes in the encoder's new result. It yields after each piece of the work."""

    def feed(self, tokens: list[int], position: int) -> Floats: ...


class StatefulDecoder:
    """The graph keeps its own KV cache, and fills the part for cross-attention at position 0."""

    def __init__(self, compiler: Compiler, states: ov.Tensor) -> None:
        self._request = compiler.compile(DECODER_GRAPH).create_infer_request()
        self._states = states

    def attend(self) -> Iterator[None]:
        yield from ()

    def feed(self, tokens: list[int], position: int) -> Floats:
        if not position:
            self._request.reset_state()
        return _logits(self._request, tokens, position, {"encoder_hidden_states": self._states})


class StatelessDecoder:
    """For older exports: one graph takes the first token, and another each later one, with the KV cache as inputs."""

    def __init__(self, compiler: Compiler, states: ov.Tensor) -> None:
        self._first = compiler.compile(DECODER_GRAPH).create_infer_request()
        self._later = compiler.compile(WITH_PAST_GRAPH).create_infer_request()
        self._inputs = {"encoder_hidden_states": states}

    def attend(self) -> Iterator[None]:
        yield from ()

    def feed(self, tokens: list[int], position: int) -> Floats:
        for at, token in enumerate(tokens, position):
            logits = _logits(request := self._later if at else self._first, [token], at, self._inputs)
            for port in request.model_outputs:
                for name in (name for name in port.get_names() if name.startswith("present")):
                    past = ov.Tensor(request.get_tensor(port).data.copy())
                    self._inputs[name.replace("present", "past_key_values")] = past
        return logits


def _logits(request: ov.InferRequest, tokens: list[int], position: int, given: dict[str, ov.Tensor]) -> Floats:
    """Exports differ in which of these inputs they have."""
    inputs = given | {
        "input_ids": ov.Tensor(np.array([tokens], np.int64)),
        "cache_position": ov.Tensor(np.arange(position, position + len(tokens))),
        "beam_idx": ov.Tensor(np.zeros(1, np.int32)),
    }
    for port in request.model_inputs:
        for name in port.get_names() & inputs.keys():
            request.set_tensor(port, inputs[name])
    run(request)
    logits: Floats = request.get_tensor("logits").data[0, -1]
    return logits
