"""Refuses a model that cannot fit before the kernel kills the process, and sizes the cache."""

import ctypes
import mmap
import sys
from pathlib import Path

from vinotap_service import resources
from vinotap_service.errors import StartupError
from vinotap_service.resources import MIB

_GIB = 1024 * MIB
_DEFAULT_CACHE_BYTES = 256 * MIB
_DEFAULT_CACHE_TOKENS = 32_768


def require_room_to_convert(name: str, parameters: int) -> None:
    # A floor: the converter holds all the weights in 16 bits, beside torch.
    advice = "serve a ready OpenVINO export of it, or run `vinotap prepare` on a larger machine"
    _require(2 * parameters + _GIB, f"Converting {name}", advice)


def require_room_to_serve(name: str, weight_bytes: int) -> None:
    _require(weight_bytes, f"Serving {name}", "choose a smaller model or smaller --weights")


def cache_blocks(wanted_mb: int | None, block_bytes: int, block_size: int, context: int, reserved: int) -> int:
    """How many blocks the cache gets. `reserved` is memory that the weights have yet to take."""
    if wanted_mb is None:
        one_context = -(-min(context, _DEFAULT_CACHE_TOKENS) // block_size) * block_bytes
        size = min(max(_DEFAULT_CACHE_BYTES, one_context), (resources.available_memory() - reserved) // 2)
        return max(2, size // block_bytes)
    _require(wanted_mb * MIB + reserved, f"A cache of {wanted_mb} MiB with the model", "lower --kv-cache-mb")
    if wanted_mb * MIB < block_bytes:
        raise StartupError(f"--kv-cache-mb {wanted_mb} holds no block; give at least {-(-block_bytes // MIB)}.")
    return wanted_mb * MIB // block_bytes


def _require(needed: int, task: str, advice: str) -> None:
    if needed > (available := resources.available_memory()):
        raise StartupError(
            f"{task} needs at least {needed / _GIB:.1f} GiB of memory and {available / _GIB:.1f} GiB is free; {advice}."
        )


def give_back() -> None:
    """Returns memory to the system after loading: freed heap, and the mapped weights that OpenVINO has repacked."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, *_ = line.split()
            # Never written to, so any page that is still needed comes back from its file.
            if line.endswith((".bin", ".blob")) and "w" not in access:
                start, end = (int(address, 16) for address in span.split("-"))
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        getattr(libc, "malloc_trim", int)(0)
