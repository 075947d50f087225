"""The compiled kernels: assembles programs for them, and makes the graph's nodes that run those."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino.utils.node_factory import NodeFactory

from vinotap_service.models.runtime.kernels import steps as records
from vinotap_service.models.runtime.kernels.steps import Constant, Rows, Step, Steps, aligned
from vinotap_service.models.runtime.kernels.weights import Weights

NATIVE_PROGRAM = "NativeProgram"  # the type of the nodes

_PACKING_THREADS = 4


class Library:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.functions = ctypes.CDLL(str(path))  # never unloaded, so no node can outlive its code
        self.functions.vinotap_packed_bytes.restype = ctypes.c_int64
        self._factory = NodeFactory()
        self._factory.add_extension(path)

    def node(self, steps: Steps, inputs: list[ov.Output]) -> ov.Node:
        """The program is a constant that all compilations of the graph share, so it is in memory once."""
        program = ov.op.Constant(self.assemble(steps), shared_memory=True)
        widths = {
            "input_widths": [one.width for one in steps.inputs],
            "output_widths": [one.width for one in steps.outputs],
        }
        return self._factory.create(NATIVE_PROGRAM, [*inputs, program.output(0)], widths)

    def assemble(self, steps: Steps) -> NDArray[np.uint8]:
        """Weights lie in the order of their steps, so that prefetching runs on from each matrix into the next."""
        places, scratch_bytes = steps.scratch_places()
        first_output = len(steps.inputs) + steps.index_inputs
        tensors = {one: index for index, one in [*enumerate(steps.inputs), *enumerate(steps.outputs, first_output)]}
        constants: list[tuple[int, Constant]] = []
        size = aligned(ctypes.sizeof(records.HeaderRecord) + len(steps.steps) * ctypes.sizeof(records.StepRecord))

        def operand(value: Rows | Constant) -> tuple[int, int, int]:
            nonlocal size
            if isinstance(value, Rows):
                home = (tensors[value], records.TENSOR) if value in tensors else (places[value], records.SCRATCH)
                return *home, value.width
            constants.append((size, value))
            size += aligned(self._packed_bytes(value) if isinstance(value, Weights) else value.nbytes)
            return constants[-1][0], records.PROGRAM, 0 if isinstance(value, Weights) else value.size

        head = bytes(records.HeaderRecord(len(steps.steps), scratch_bytes, steps.block_halves, len(steps.inputs)))
        head += b"".join(
            _encode(step, operand(step.result), tuple(map(operand, step.operands))) for step in steps.steps
        )
        memory = np.zeros(size + aligned(1), np.uint8)
        program = memory[-memory.ctypes.data % aligned(1) :][:size]
        program[: len(head)] = np.frombuffer(head, np.uint8)
        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            list(pool.map(lambda placed: self._write(placed[1], program[placed[0] :]), constants))
        return program

    def _packed_bytes(self, weights: Weights) -> int:
        return int(self.functions.vinotap_packed_bytes(ctypes.byref(_matrix(weights))))

    def _write(self, value: Constant, target: NDArray[np.uint8]) -> None:
        if not isinstance(value, Weights):
            target[: value.nbytes].view(np.float32)[:] = value
            return
        repeats = value.inputs // value.scales.shape[1] // value.group if value.bits == 4 else 1
        scales, zeros = (one.repeat(repeats, axis=1) for one in (value.scales.astype(np.float32), value.zeros))
        arrays = [np.ascontiguousarray(one) for one in (value.codes, scales, zeros)]
        source = records.CompressedRecord(*(one.ctypes.data for one in arrays), value.is_signed)
        self.functions.vinotap_pack(ctypes.byref(_matrix(value)), ctypes.byref(source), target.ctypes)


def _matrix(weights: Weights) -> ctypes.Structure:
    return records.MatrixRecord(weights.bits, weights.outputs, weights.inputs, weights.group)


def _encode(step: Step, result: tuple[int, ...], operands: tuple[tuple[int, ...], ...]) -> bytes:
    record = records.StepRecord(result, operands, kind=step.kind, size=step.size, epsilon=step.epsilon)
    if isinstance(weights := step.operands[-1], Weights):
        record.matrix = _matrix(weights)
    elif step.result.group:
        record.matrix = records.MatrixRecord(inputs=step.result.width, group=step.result.group)
    elif own := step.attention:
        queries = step.result.width // own.head_size
        record.heads = records.HeadsRecord(queries, own.key_heads, own.head_size, own.scale, own.is_paged)
        record.cache_offset = own.cache_offset
    return bytes(record)
