"""The state tensors of a compiled paged graph."""

import math

import openvino as ov

from vinotap_service.models.runtime.recurrent import EXTRA_SLOTS

_KEYS_AND_VALUES = ("key_cache.", "value_cache.")
_RECURRENT = "conv_state_table."


class KvCache:
    """Block i is row i of every tensor. Recurrent state has extra rows, the first of them zeros."""

    def __init__(self, core: ov.Core, compiled: ov.CompiledModel, device: str) -> None:
        self._gpu = core.get_default_context(device) if device.startswith("GPU") else None
        # An 8-bit cache packs its scales into the shape, so the shape does not tell this.
        self.block_size = 32 if self._gpu is None else 16
        # Each layer's own port has its type and shape, and layers may differ.
        self._ports = [
            (port, [dimension.get_length() for dimension in list(port.get_partial_shape())[1:]])
            for port in compiled.inputs
            if port.get_any_name().startswith((*_KEYS_AND_VALUES, _RECURRENT))
        ]
        self._recurrent = [i for i, (port, _) in enumerate(self._ports) if port.get_any_name().startswith(_RECURRENT)]
        self.recurrent = bool(self._recurrent)
        self.quantized = not all(port.get_element_type().is_real() for port, _ in self._ports)
        self.block_bytes = sum(math.prod(shape) * port.get_element_type().bitwidth // 8 for port, shape in self._ports)
        self._tensors: list[ov.Tensor | ov.RemoteTensor] = []

    def allocate(self, block_count: int) -> None:
        for port, block_shape in self._ports:
            name, kind = port.get_any_name(), port.get_element_type()
            recurrent = name.startswith(_RECURRENT)
            shape = ov.Shape([block_count + EXTRA_SLOTS * recurrent, *block_shape])
            # On a GPU, a host tensor would be uploaded at every step.
            tensor = ov.Tensor(kind, shape) if self._gpu is None else self._gpu.create_tensor(kind, shape, {})
            if recurrent:
                zeros = ov.Tensor(kind, [1, *block_shape])
                zeros.data[:] = 0
                zeros.copy_to(_row(tensor, block_shape, block_count))
            self._tensors.append(tensor)
        self._arrays = [tensor.data for tensor in self._tensors] if self._gpu is None else []

    def attach(self, request: ov.InferRequest) -> None:
        for tensor, (port, _) in zip(self._tensors, self._ports, strict=True):
            request.set_tensor(port.get_any_name(), tensor)

    def copy_block(self, source: int, target: int, recurrent_only: bool = False) -> None:
        for index in self._recurrent if recurrent_only else range(len(self._tensors)):
            if self._gpu is None:
                self._arrays[index][target] = self._arrays[index][source]
            else:
                tensor, (_, shape) = self._tensors[index], self._ports[index]
                _row(tensor, shape, source).copy_to(_row(tensor, shape, target))


def _row(tensor: ov.Tensor | ov.RemoteTensor, shape: list[int], index: int) -> ov.Tensor | ov.RemoteTensor:
    kind = ov.RemoteTensor if isinstance(tensor, ov.RemoteTensor) else ov.Tensor
    return kind(tensor, ov.Coordinate([index] + [0] * len(shape)), ov.Coordinate([index + 1, *shape]))
