"""Compiles the kernels at first use, since their library is bound to one OpenVINO version and one instruction set."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import openvino as ov

from vinotap_service.errors import StartupError
from vinotap_service.models.store.entries import build_once, entry_name

SOURCES = Path(__file__).with_name("cpp")

_LIBRARY = "kernels.so"
_OPENVINO = Path(ov.__file__).parent
# The compiler may not fuse multiplications and additions itself, or a row's result would depend on its tile.
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")


class KernelsUnavailableError(StartupError):
    """Its message is a cause, without a full stop."""


class InstructionSet(NamedTuple):
    name: str
    vector_bits: int
    features: tuple[str, ...]  # as /proc/cpuinfo names them

    @property
    def flags(self) -> list[str]:
        return [f"-DVECTOR_BITS={self.vector_bits}", *(f"-m{name.replace('_', '')}" for name in self.features)]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The best comes last. Each is under the name by which OV_CPU_MAX_ISA limits OpenVINO to it.
INSTRUCTION_SETS = {
    "AVX2": InstructionSet("avx2", 256, _AVX2),
    "AVX2_VNNI": InstructionSet("avx_vnni", 256, (*_AVX2, "avx_vnni")),
    "AVX512_CORE": InstructionSet("avx512", 512, _AVX512),
    "AVX512_CORE_VNNI": InstructionSet("avx512_vnni", 512, (*_AVX512, "avx512_vnni")),
}


def cpu_features() -> set[str]:
    is_supported = sys.platform == "linux" and platform.machine() == "x86_64"
    return set(Path("/proc/cpuinfo").read_text().split()) if is_supported else set()


def best_instruction_set() -> InstructionSet | None:
    best, features = None, cpu_features()
    for name, instructions in INSTRUCTION_SETS.items():
        if features.issuperset(instructions.features):
            best = instructions
        if name == os.environ.get("OV_CPU_MAX_ISA", "").upper():
            break
    return best


def build(
    instructions: InstructionSet, cache_dir: Path, report: Callable[[str], None], more: Sequence[str] = ()
) -> Path:
    """Returns the library. One that is in the cache needs no compiler. `more` is further flags for it."""
    flags = [*_FLAGS, *instructions.flags, *more]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCES.iterdir()))).hexdigest()
    entry = cache_dir / "kernels" / entry_name(instructions.name, digest, flags, ov.__version__, platform.libc_ver())

    def write(target: Path) -> None:
        compiler = _find_compiler()
        report(f"Compiling the {instructions.name} kernels; this happens once")
        _compile([*compiler, *flags], target / _LIBRARY)

    build_once(entry, write)
    return entry / _LIBRARY


def _find_compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise KernelsUnavailableError(f"CXX names the compiler {named[0]}, which is not installed")
        return named
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return [found]
    raise KernelsUnavailableError("there is no C++ compiler; install g++ or clang, or set CXX")


def _compile(command: list[str], library: Path) -> None:
    def run(*arguments: object) -> None:
        result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, errors="replace")
        if result.returncode:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            raise KernelsUnavailableError(f"{command[0]} fails: {next((x for x in lines if 'error' in x), lines[-1])}")

    # The process has loaded both by the time that it loads the kernels, so their folder need not be recorded.
    linked = [*_OPENVINO.glob("libs/libopenvino.so.*"), *_OPENVINO.glob("libs/libtbb.so.*")]
    if not linked:
        raise KernelsUnavailableError("this OpenVINO comes without its headers and libraries; install it with pip")
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor() as pool:
        objects = {source: Path(scratch) / f"{source.stem}.o" for source in SOURCES.glob("*.cpp")}
        list(
            pool.map(
                lambda source: run("-isystem", _OPENVINO / "include", "-c", source, "-o", objects[source]), objects
            )
        )
        run("-shared", *objects.values(), *linked, "-o", library)
