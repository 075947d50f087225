"""Reads a GGUF file. The gguf package's reader makes arrays for every token, and so takes many seconds to open one."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from vinotap_service.errors import StartupError
from vinotap_service.models.store.gguf.names import parts_of
from vinotap_service.models.store.wholeness import require_fetched

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by type code
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True, slots=True)
class Tensor:
    file: Path
    offset: int
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    kind: gguf.GGMLQuantizationType

    @property
    def size_bytes(self) -> int:
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_length * block_bytes

    def dequantize(self) -> NDArray[np.float32]:
        stored = np.fromfile(self.file, np.uint8, self.size_bytes, offset=self.offset)
        return gguf.dequantize(stored.reshape(*self.shape[:-1], -1), self.kind)


class GgufModel:
    """The metadata and tensors of a file, or of all the parts of a split one."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name  # as the operator gave it
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        parts = [path.with_name(part) for part in parts_of(path.name)]
        for part in parts:
            self._read(part, name if len(parts) == 1 else f"{part.name} of {name}")
        if (count := self.metadata.get("split.count", 0)) > len(parts):
            raise StartupError(f"{name} is one of {count} parts; keep their names, which end in -of-{count:05d}.gguf.")

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise StartupError(f"{self.name} lacks {key}; give a newer GGUF file, or the original checkpoint.")
        return self.metadata[key]

    def unsupported(self, what: str) -> StartupError:
        return StartupError(f"{self.name} has {what}, which cannot be read from GGUF; give the original checkpoint.")

    def _read(self, file: Path, label: str) -> None:
        require_fetched(file, label)
        try:
            with file.open("rb") as stream:
                self._read_header(_Cursor(stream, file.stat().st_size), file, label)
        except EOFError:
            raise StartupError(f"{label} is cut off; download it again.") from None
        except (ValueError, KeyError, TypeError, RecursionError, ZeroDivisionError):
            raise StartupError(f"{label} has a damaged header; download it again.") from None

    def _read_header(self, cursor: "_Cursor", file: Path, label: str) -> None:
        if cursor.take(4) != b"GGUF":
            raise StartupError(f"{label} is not a GGUF file; download it again.")
        if cursor.numbers("I")[0] not in (2, 3):
            raise StartupError(f"{label} is not little-endian GGUF of version 2 or 3; give a file that is.")
        tensor_count, key_count = cursor.numbers("Q", 2)
        metadata = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(key_count)}
        listed = [cursor.tensor() for _ in range(tensor_count)]
        start = cursor.position + -cursor.position % metadata.get("general.alignment", 32)
        kinds = {code: self._kind(code) for code in {code for _, _, code, _ in listed}}
        for name, shape, code, offset in listed:
            self.tensors[name] = tensor = Tensor(file, start + offset, shape[::-1], kinds[code])
            if not (shape and all(shape)) or shape[0] % gguf.GGML_QUANT_SIZES[tensor.kind][0]:
                raise ValueError("an empty tensor, or rows that are not whole blocks")
            if tensor.offset + tensor.size_bytes > cursor.size:
                raise EOFError
        self.metadata = metadata | self.metadata

    def _kind(self, code: int) -> gguf.GGMLQuantizationType:
        try:
            kind = gguf.GGMLQuantizationType(code)
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)  # a trial on one block
        except (ValueError, NotImplementedError):
            raise StartupError(
                f"{self.name} has tensors of the unknown type {code}; choose another quantization, such as Q8_0."
            ) from None
        return kind


class _Cursor:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self.size, self.position = size, 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size:
            raise EOFError
        return self._stream.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, dimensions, type code and offset."""
        name, shape = self.string(), self.numbers("Q", *self.numbers("I"))
        return name, shape, self.numbers("I")[0], self.numbers("Q")[0]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            [number] = self.numbers(_NUMBERS[kind])
            return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number  # 0.6, not 0.60000002
        [kind], [count] = self.numbers("I"), self.numbers("Q")
        return (
            list(self.numbers(_NUMBERS[kind], count)) if kind in _NUMBERS else [self.value(kind) for _ in range(count)]
        )
