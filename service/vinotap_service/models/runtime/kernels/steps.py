"""A program for the kernels: steps over rows of floats, with their records as cpp/program.cpp declares them."""

import ctypes
import enum
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vinotap_service.models.runtime.kernels.weights import Weights

BLOCK_SIZE = 32  # tokens, as in OpenVINO's CPU attention
PAGING_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")  # they follow the cache

_QUANTIZED_BYTES = 72  # of one group
_LINE = 64


class Kind(enum.IntEnum):
    LINEAR = 0
    ATTENTION = enum.auto()
    SEGMENT_ATTENTION = enum.auto()
    QUANTIZE = enum.auto()
    ADD = enum.auto()
    MULTIPLY = enum.auto()
    SWISH = enum.auto()
    GELU = enum.auto()
    GELU_ERF = enum.auto()
    RMS_NORM = enum.auto()
    LAYER_NORM = enum.auto()
    ROTATE = enum.auto()


@dataclass(eq=False, frozen=True, slots=True)
class Rows:
    """A value with one row for each token."""

    width: int
    group: int = 0  # if it is quantized

    @property
    def row_bytes(self) -> int:
        return -(-self.width // self.group) * _QUANTIZED_BYTES if self.group else 4 * self.width


Constant = NDArray[np.float32] | Weights


@dataclass(frozen=True, slots=True)
class Attention:
    key_heads: int
    head_size: int
    scale: float
    is_paged: bool = True  # else all rows attend to each other, and no query heads share a key head
    cache_offset: int = 0  # in a block, in halves

    @property
    def block_halves(self) -> int:
        return 2 * BLOCK_SIZE * self.key_heads * self.head_size


@dataclass(frozen=True, slots=True)
class Step:
    kind: Kind
    result: Rows
    operands: tuple[Rows | Constant, ...]
    size: int = 0  # of the runs that are normalized, or how many of a segment's rows attend, if not all
    epsilon: float = 0
    attention: Attention | None = None


@dataclass(slots=True)
class Steps:
    inputs: list[Rows] = field(default_factory=list)
    outputs: list[Rows] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    block_halves: int = 0  # of the cache, if any step is paged attention

    @property
    def index_inputs(self) -> int:
        """How many tensors follow the inputs, and tell attention which rows belong together."""
        if self.block_halves:
            return 1 + len(PAGING_INPUTS)
        return any(step.kind is Kind.SEGMENT_ATTENTION for step in self.steps)

    def add_linears(self, source: Rows, products: list[tuple[Rows, Weights]]) -> None:
        """Products of the same rows share their quantization, and run side by side."""
        quantized = {weights.group: Rows(source.width, weights.group) for _, weights in products}
        self.steps += [Step(Kind.QUANTIZE, rows, (source,)) for rows in quantized.values()]
        self.steps += [Step(Kind.LINEAR, result, (quantized[weights.group], weights)) for result, weights in products]

    def scratch_places(self) -> tuple[dict[Rows, int], int]:
        """Where each inner value lies among one row's scratch bytes, and how many those are.

        Threads go through their rows' steps without waiting for each other. So only a value of the same layout may
        take another's place.
        """
        last_reads = {one: step for step in self.steps for one in step.operands if isinstance(one, Rows)}
        places, free, total = dict[Rows, int](), defaultdict[tuple[int, int], list[int]](list), 0
        for step in self.steps:
            ending = [one for one in step.operands if isinstance(one, Rows) and last_reads[one] is step]
            ending = [one for one in dict.fromkeys(ending) if one in places]
            in_place = not step.attention
            for one in ending if in_place else ():
                free[one.width, one.group].append(places[one])
            if (result := step.result) not in self.outputs:
                if not (own := free[result.width, result.group]):
                    own.append(total)
                    total += aligned(result.row_bytes)
                places[result] = own.pop()
            for one in () if in_place else ending:
                free[one.width, one.group].append(places[one])
        return places, total


def distance_bias(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """Segment attention's operand, from [heads, 2 * longest - 1]. The kernel reads up to a vector past a text's end."""
    return np.pad(table, [(0, 0), (_LINE // 4, _LINE // 4)]).reshape(-1)


def aligned(size: int) -> int:
    return -(-size // _LINE) * _LINE


def _record(name: str, **fields: type) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_I32, _I64, _F32, _ADDRESS = ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_void_p

TENSOR, SCRATCH, PROGRAM = range(3)  # an operand's home

MatrixRecord = _record("Matrix", bits=_I32, outputs=_I32, inputs=_I32, group=_I32)
CompressedRecord = _record("Compressed", codes=_ADDRESS, scales=_ADDRESS, zeros=_ADDRESS, is_signed=_I32)
HeadsRecord = _record("Heads", queries=_I32, keys=_I32, size=_I32, scale=_F32, is_paged=_I32)
OperandRecord = _record("Operand", place=_I64, home=_I32, width=_I32)
HeaderRecord = _record("Header", steps=_I64, scratch_bytes=_I64, block_stride=_I64, first_paging_tensor=_I64)
StepRecord = _record(
    "Step",
    result=OperandRecord,
    operands=OperandRecord * 4,
    cache_offset=_I64,
    matrix=MatrixRecord,
    heads=HeadsRecord,
    kind=_I32,
    size=_I32,
    epsilon=_F32,
)
