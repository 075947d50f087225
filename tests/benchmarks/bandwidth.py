"""The rate at which all cores together read memory. A token reads all weights once, so this caps one plain stream."""

import ctypes
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import psutil

from tests.benchmarks.contenders import output_of

_BYTES = 10**9  # far more than a cache holds; runs a power of two apart would collide in it
_LINE, _PASSES = 64, 2
# Runs read side by side, and bytes of prefetch. Which is fastest depends on the CPU.
_PATTERNS = list(product((1, 2, 4, 8), (0, 2048)))


def measure():
    """GB/s with the fastest pattern."""
    cores, read = len(psutil.Process().cpu_affinity()), _compiled()
    parts = [np.ones(_BYTES // cores, np.uint8) for _ in range(cores)]

    def speed(pattern):
        def read_part(part):
            return sum(read(part.ctypes.data, part.size, *pattern) for _ in range(_PASSES))

        start = time.perf_counter()
        lines = sum(pool.map(read_part, parts))  # each line adds 1, so this counts what was really read
        return lines * _LINE / (time.perf_counter() - start) / 1e9

    with ThreadPoolExecutor(cores) as pool:
        return max(map(speed, _PATTERNS))


@cache
def _compiled():
    """In C, since numpy's reductions read one run without prefetching, which is slower than a matrix kernel."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_memory.c"), f"{folder}/read_memory.so"
        output_of(args=["cc", "-O2", "-shared", "-fPIC", source, "-o", library], text=True)
        read = ctypes.CDLL(library).read_memory
    read.argtypes, read.restype = [ctypes.c_void_p, *[ctypes.c_size_t] * 3], ctypes.c_uint64
    return read
