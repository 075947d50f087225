"""Turns a text's hidden states into its vector."""

from collections.abc import Callable

import numpy as np
from safetensors import SafetensorError, deserialize

from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.encoders.modules import Dense, Modules
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.variants.peft_files import to_floats

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# Each takes the rows that count, and the position of the first of them.
_POOLS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, first: rows[0],
    "lasttoken": lambda rows, first: rows[-1],
    "max": lambda rows, first: rows.max(axis=0),
    "mean": lambda rows, first: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, first: np.average(rows, 0, 1 + first + np.arange(len(rows), dtype=np.float32)),
}
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
}


class Pooler:
    def __init__(self, folder: ModelFolder, modules: Modules) -> None:
        self.needs_only_last = modules.pooling == ("lasttoken",)
        self._modules = modules
        self._layers = [(*_read(folder, one), _ACTIVATIONS[one.activation]) for one in modules.dense]

    def pool(self, rows: Floats, prompt_length: int) -> Floats:
        """The vector is not yet normalized."""
        first = 0 if self._modules.pools_prompt else min(prompt_length, len(rows) - 1)
        vector = np.concatenate([_POOLS[mode](rows[first:], first) for mode in self._modules.pooling])
        for weights, bias, activation in self._layers:
            # Not `@`, whose library would start threads of its own beside OpenVINO's.
            vector = activation(np.einsum("oi,i->o", weights, vector) + bias)
        return vector[: self._modules.dimensions]


def _read(folder: ModelFolder, layer: Dense) -> tuple[Floats, Floats]:
    try:
        stored = dict(deserialize((folder.path / layer.weights).read_bytes()))  # type: ignore[no-untyped-call]
        tensors = {
            name: to_floats(np.frombuffer(one["data"], _TYPES[one["dtype"]])).reshape(one["shape"])
            for name, one in stored.items()
        }
        return tensors["linear.weight"], tensors.get("linear.bias", np.zeros(1, np.float32))
    except (SafetensorError, KeyError) as error:
        raise StartupError(f"Cannot read {layer.weights} of {folder.name}: {gist(error)}; download it again.") from None
