"""The state tensors of a compiled paged graph."""

import math
from itertools import chain

import openvino as ov

from vinotap_service.engine.cache.full_attention import FullAttentionSpec
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.models.runtime.recurrent import EXTRA_SLOTS

_RECURRENT = "conv_state_table."
# Each kind of cache group, with the prefixes of its inputs' names.
_GROUPS = {FullAttentionSpec: ("key_cache.", "value_cache."), RecurrentSpec: (_RECURRENT,)}


class KvCache:
    """Block i of a group is row i of its tensors. Recurrent state has extra rows, the first of them zeros."""

    def __init__(self, core: ov.Core, compiled: ov.CompiledModel, device: str) -> None:
        self._gpu = core.get_default_context(device) if device.startswith("GPU") else None
        # An 8-bit cache packs its scales into the shape, so the shape does not tell this.
        self.block_size = 32 if self._gpu is None else 16
        # Each layer's own port has its type and shape, and layers may differ.
        self._ports = [
            (port, [dimension.get_length() for dimension in list(port.get_partial_shape())[1:]])
            for port in compiled.inputs
            if port.get_any_name().startswith(tuple(chain(*_GROUPS.values())))
        ]
        self._members: list[list[int]] = []  # for each group, the indices of its tensors
        self.groups: list[CacheSpec] = []
        self.quantized = not all(port.get_element_type().is_real() for port, _ in self._ports)
        self.block_bytes = sum(math.prod(shape) * port.get_element_type().bitwidth // 8 for port, shape in self._ports)
        self._tensors: list[ov.Tensor | ov.RemoteTensor] = []

    def allocate(self, block_count: int) -> None:
        for spec, prefixes in _GROUPS.items():
            if members := [i for i, (port, _) in enumerate(self._ports) if port.get_any_name().startswith(prefixes)]:
                self.groups.append(spec(block_count))
                self._members.append(members)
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

    def copy_block(self, group: int, source: int, target: int) -> None:
        for index in self._members[group]:
            if self._gpu is None:
                self._arrays[index][target] = self._arrays[index][source]
            else:
                tensor, (_, shape) = self._tensors[index], self._ports[index]
                _row(tensor, shape, source).copy_to(_row(tensor, shape, target))


def _row(tensor: ov.Tensor | ov.RemoteTensor, shape: list[int], index: int) -> ov.Tensor | ov.RemoteTensor:
    kind = ov.RemoteTensor if isinstance(tensor, ov.RemoteTensor) else ov.Tensor
    return kind(tensor, ov.Coordinate([index] + [0] * len(shape)), ov.Coordinate([index + 1, *shape]))
