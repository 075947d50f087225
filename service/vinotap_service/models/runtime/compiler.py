"""Compiles a model's graphs for one device, through a cache on disk."""

import hashlib
import logging
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path

import openvino as ov

from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.runtime.graph import is_paged, nodes_of, read_graph
from vinotap_service.models.runtime.kernels.fusion import replace_products
from vinotap_service.models.runtime.kernels.library import NATIVE_PROGRAM, Library
from vinotap_service.models.store.entries import CacheError, build_once, entry_name, stamp
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_LAYOUT_VERSION = 2  # raise it when derived entries made by older code must not be used
_CODE_FOLDERS = "encoders", "families", "runtime", "speech", "variants", "verification"
_SMALL_BYTES = 512 * MIB
# OpenVINO and oneDNN cache kernels for each batch size, 1.2 MB together, so by default memory grows for thousands of
# requests. OpenVINO's cache gets the lower limit: its entries are larger, and quick to rebuild from oneDNN's.
_OPENVINO_CACHE_ENTRIES, _ONEDNN_CACHE_ENTRIES = "32", "160"


class Compiler:
    """With `kernels`, compressed weights run on those and not on OpenVINO's."""

    def __init__(
        self,
        core: ov.Core,
        folder: Path,
        device: str,
        options: ModelOptions,
        cached: bool = True,
        kernels: Library | None = None,
    ) -> None:
        self.core = core
        self.kernels = kernels
        self.device = device
        self._folder = folder
        self._cached = cached
        self._cache = options.cache_dir / "compiled"
        self._native_bytes = 0  # of the weights that the native kernels have taken
        self.config = device_config(device, options)

    def compile(
        self, filename: str | Path, edit: Callable[[ov.Model], None] | None = None, added: str = ""
    ) -> ov.CompiledModel:
        """`added` is a digest of any weights that `edit` adds."""
        path = self._folder / filename
        graph = read_graph(self.core, path)
        if edit:
            edit(graph)
        if self.kernels:
            replace_products(graph, self.kernels)
            self._native_bytes += sum(
                node.input_values()[-1].get_shape()[0] for node in nodes_of(graph, NATIVE_PROGRAM)
            )
        # The CPU plugin saves paged attention without its head sizes. It then fails to load that, in silence, and
        # compiles and saves it again at every start. A native graph compiles sooner than it would load.
        if not self._cached or (self.device == "CPU" and (is_paged(graph) or nodes_of(graph, NATIVE_PROGRAM))):
            return self.compile_uncached(graph)
        compiled = None

        def compile_through(folder: Path) -> None:
            nonlocal compiled
            # The folder's name is the key. A fixed id spares OpenVINO from hashing all the weights for its own.
            caching = {"CACHE_DIR": str(folder), "CACHE_BLOB_ID": "1"}
            compiled = self.core.compile_model(graph, self.device, {**caching, **self.config})

        # OpenVINO writes its cache files in place, so a killed start would leave half of one.
        entry = self._entry(path, graph, added)
        try:
            build_once(entry, compile_through, owner=self._folder)
        except CacheError as error:
            log.warning("The compiled model is not cached. %s", error)
            return compiled or self.compile_uncached(graph)
        if compiled is None:
            compile_through(entry)
        return compiled

    def compile_uncached(self, graph: ov.Model) -> ov.CompiledModel:
        return self.core.compile_model(graph, self.device, self.config)

    def is_small(self, filename: str | Path) -> bool:
        """True on a CPU under 512 MiB. Per-operation overhead dominates such steps, so a second graph pays off."""
        return self.device == "CPU" and (self._folder / filename).with_suffix(".bin").stat().st_size < _SMALL_BYTES

    def free_memory(self, weight_bytes: int) -> int:
        """What is left on the device for the KV cache, once the graphs are compiled."""
        host = resources.available_memory()
        if not self.device.startswith("GPU"):
            return host - max(0, weight_bytes - self._native_bytes)  # OpenVINO repacks its weights at their first use
        used = sum(self.core.get_property(self.device, "GPU_MEMORY_STATISTICS").values())
        free: int = self.core.get_property(self.device, "GPU_DEVICE_TOTAL_MEM_SIZE") - used
        is_discrete = self.core.get_property(self.device, "DEVICE_TYPE") == ov.properties.device.Type.DISCRETE
        return free if is_discrete else min(free, host)

    def _entry(self, path: Path, graph: ov.Model, added: str) -> Path:
        hardware = self.core.get_property(self.device, "FULL_DEVICE_NAME")
        identity = (
            graph_identity(path),
            code_digest(),
            added,
            len(graph.get_ops()),
            hardware,
            sorted(self.config.items()),
        )
        return self._cache / entry_name(f"{path.stem}-{self.device}", identity)


def graph_identity(path: Path) -> object:
    """Changes with a graph's files, and with OpenVINO."""
    return str(path), stamp(path), stamp(path.with_suffix(".bin")), _LAYOUT_VERSION, ov.__version__


@cache
def code_digest() -> str:
    """Changes with the code that edits, feeds and verifies graphs."""
    folders = (Path(__file__).parents[1] / name for name in _CODE_FOLDERS)
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def bound_kernel_cache(options: ModelOptions) -> None:
    """Limits oneDNN's kernel cache, unless on a GPU, where kernels are slow to rebuild. Call it before compiling."""
    if options.device == "CPU" or not any(name.startswith("GPU") for name in ov.Core().available_devices):
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", _ONEDNN_CACHE_ENTRIES)


def device_config(device: str, options: ModelOptions) -> dict[str, str]:
    # Exports differ in their default, and an 8-bit cache moves logits by as much as 0.5.
    config = {"KV_CACHE_PRECISION": "f16"}
    if options.precision != "auto":
        config["INFERENCE_PRECISION_HINT"] = options.precision
    if device == "CPU":
        if platform.machine().lower() in ("aarch64", "arm64"):
            config["KV_CACHE_PRECISION"] = "f32"  # its paged attention has no 16-bit cache
        # Left alone, OpenVINO picks bf16 where the CPU has it, and results then differ from machine to machine.
        config.setdefault("INFERENCE_PRECISION_HINT", "f32")
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "64"  # a tenth faster on batches than OpenVINO's 32
        config["CPU_RUNTIME_CACHE_CAPACITY"] = _OPENVINO_CACHE_ENTRIES
        if threads := options.threads or resources.cpu_quota():
            config["INFERENCE_NUM_THREADS"] = str(threads)
            config["ENABLE_CPU_PINNING"] = "NO"  # processes that share a machine would all pick its first cores
    return {**config, **options.ov_config}
