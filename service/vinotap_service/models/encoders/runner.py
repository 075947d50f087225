"""Runs an encoder, which reads each text whole."""

from collections.abc import Generator
from functools import partial

import numpy as np
import openvino as ov

from vinotap_service.engine.encoding import Text
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.modules import Modules
from vinotap_service.models.encoders.packing import can_pack, pack, packing_inputs
from vinotap_service.models.encoders.pooling import Pooler
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import Inputs
from vinotap_service.models.runtime.inference import run
from vinotap_service.models.store.folder import ModelFolder

GRAPH = "openvino_model.xml"
_SAMPLE_LENGTHS = 96, 71, 45, 44


class WholeTextRunner:
    """Implements the engine's EncoderRunner."""

    most_texts = 1024
    chunk_tokens = None

    def __init__(self, folder: ModelFolder, modules: Modules, compiler: Compiler) -> None:
        kernels = compiler.kernels if can_pack(folder) else None
        # A cross-encoder's head reads the first token.
        self._first_only = not modules.pooling or (modules.pooling == ("cls",) and modules.pools_prompt)
        edit = partial(pack, max_length=modules.max_length, first_only=self._first_only)
        compiled = compiler.compile(GRAPH, partial(edit, library=kernels) if kernels else None)
        self.pads = kernels is None
        self.max_length = modules.max_length
        self._names = {name for port in compiled.inputs for name in port.get_names()}
        self._request = compiled.create_infer_request()
        self._pooler = Pooler(folder, modules) if modules.pooling else None
        self._config = folder.text_config
        if self._pooler and "logits" in compiled.output(0).get_names():
            raise StartupError(f"The IR of {folder.name} gives logits; export it for the task feature-extraction.")

    def run(self, texts: list[Text]) -> Generator[None, None, Floats]:
        yield from ()  # it never pauses
        return self._encode(texts)

    def run_sample(self) -> Floats:
        return self._encode(sample_texts(self._config["vocab_size"], self.max_length))

    def _encode(self, texts: list[Text]) -> Floats:
        inputs = padded_inputs(texts, self._config.get("pad_token_id") or 0)
        inputs |= {} if self.pads else packing_inputs(inputs["attention_mask"], self._first_only)
        for name in inputs.keys() & self._names:
            self._request.set_tensor(name, ov.Tensor(inputs[name]))
        run(self._request)
        results: Floats = self._request.get_output_tensor(0).data
        if not self._pooler:
            return results.copy()
        pairs = zip(results, texts, strict=True)
        return np.stack([self._pooler.pool(rows[: len(text)], text.prompt_length) for rows, text in pairs])


def padded_inputs(texts: list[Text], padding: int) -> Inputs:
    positions = np.tile(np.arange(max(map(len, texts))), (len(texts), 1))
    mask = positions < [[len(text)] for text in texts]
    tokens = np.full(mask.shape, padding)
    tokens[mask] = np.concatenate([text.tokens for text in texts])
    types = positions >= [[text.second_segment or positions.size] for text in texts]
    named = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types, "position_ids": positions}
    return {name: values.astype(np.int64) for name, values in named.items()}


def sample_texts(vocabulary: int, max_length: int) -> list[Text]:
    rng, highest = np.random.default_rng(0), min(vocabulary, 4000)
    return [Text(rng.integers(highest // 2, highest, min(one, max_length), np.int32)) for one in _SAMPLE_LENGTHS]
