"""The cache tensors of a compiled paged graph."""

import math
import mmap
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import openvino as ov

from vinotap_service.engine.cache.full_attention import FullAttentionSpec
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.cache.sliding_window import SlidingWindowSpec
from vinotap_service.models.runtime.attention import Windows
from vinotap_service.models.runtime.cache_sizes import CacheShape
from vinotap_service.models.runtime.kernels.fusion import NATIVE_CACHE
from vinotap_service.models.runtime.recurrent import STATE_TABLE

Tensor: TypeAlias = ov.Tensor | ov.RemoteTensor


class KvCache:
    """Block i of a group is row i of its tensors. Recurrent state has one more row, of zeros."""

    def __init__(self, core: ov.Core, compiled: ov.CompiledModel, device: str, windows: Windows, context: int) -> None:
        self._gpu = core.get_default_context(device) if device.startswith("GPU") else None
        # Each layer's own port has its type and shape, and layers may differ.
        ports = {port.get_any_name(): port for port in compiled.inputs}
        attention = [port for name, port in ports.items() if name.startswith(("key_cache.", "value_cache."))]
        native = [port for name, port in ports.items() if name == NATIVE_CACHE]
        self._ports = {
            FullAttentionSpec: native + [port for port in attention if port.get_any_name() not in windows.tensors],
            SlidingWindowSpec: [port for port in attention if port.get_any_name() in windows.tensors],
            RecurrentSpec: [port for name, port in ports.items() if STATE_TABLE in name],
        }
        full, window, state = (sum(map(_block_bytes, own)) for own in self._ports.values())
        # An 8-bit cache packs its scales into the shape, so the shape does not tell the block size.
        self.shape = CacheShape(32 if self._gpu is None else 16, full, window, state, windows.width, context)
        self.quantized = not all(port.get_element_type().is_real() for port in attention)
        self.heads = min((_block_shape(port)[0] for port in attention), default=0)  # in OpenVINO's attention
        self._groups: list[dict[str, Tensor]] = []

    def allocate(self, groups: list[CacheSpec]) -> None:
        for spec in groups:
            self._groups.append({port.get_any_name(): self._new(port, spec) for port in self._ports[type(spec)]})
        self._arrays = [[one.data for one in own.values()] for own in self._groups] if self._gpu is None else []

    def attach(self, request: ov.InferRequest) -> None:
        for tensors in self._groups:
            for name, tensor in tensors.items():
                request.set_tensor(name, tensor)

    def copy_block(self, group: int, source: int, target: int) -> None:
        if self._gpu is None:
            for array in self._arrays[group]:
                array[target] = array[source]
        else:
            for tensor in self._groups[group].values():
                _row(tensor, source).copy_to(_row(tensor, target))

    def _new(self, port: ov.ConstOutput, spec: CacheSpec) -> Tensor:
        kind, recurrent = port.get_element_type(), isinstance(spec, RecurrentSpec)
        shape = ov.Shape([spec.block_count + recurrent, *_block_shape(port)])
        if port.get_any_name() == NATIVE_CACHE:
            return _in_huge_pages(list(shape))
        # On a GPU, a host tensor would be uploaded at every step.
        tensor = ov.Tensor(kind, shape) if self._gpu is None else self._gpu.create_tensor(kind, shape, {})
        if recurrent:
            zeros = ov.Tensor(kind, [1, *_block_shape(port)])
            zeros.data[:] = 0
            zeros.copy_to(_row(tensor, spec.block_count))
        return tensor


def _in_huge_pages(shape: list[int]) -> ov.Tensor:
    """Attention reads one page here and one there, so with small pages it would wait for each one's address."""
    pages = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may lack them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return ov.Tensor(np.frombuffer(pages, np.uint8).reshape(shape), shared_memory=True)


def _block_shape(port: ov.ConstOutput) -> list[int]:
    return [dimension.get_length() for dimension in list(port.get_partial_shape())[1:]]


def _block_bytes(port: ov.ConstOutput) -> int:
    return int(math.prod(_block_shape(port)) * port.get_element_type().bitwidth // 8)


def _row(tensor: Tensor, index: int) -> Tensor:
    kind, [_, *shape] = ov.RemoteTensor if isinstance(tensor, ov.RemoteTensor) else ov.Tensor, tensor.get_shape()
    return kind(tensor, ov.Coordinate([index] + [0] * len(shape)), ov.Coordinate([index + 1, *shape]))
