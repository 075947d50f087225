"""Opens a model that does not generate text, such as an encoder, on the best device and kernels."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Generic, Protocol, TypeVar

import numpy as np
import openvino as ov

from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.capabilities import ModelFacts
from vinotap_service.models.runtime import memory
from vinotap_service.models.runtime.compiler import Compiler, bound_kernel_cache, graph_identity
from vinotap_service.models.runtime.devices import choose_device, device_for_kernels
from vinotap_service.models.runtime.graph import read_graph, weigh
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.store.digest import weights_digest
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report, weight_bytes
from vinotap_service.models.verification.kernels import Verdict, choose_by

_TOLERANCE = 0.25  # relative. Rounding to 8 bits gives under 0.1, and a wrong graph about 1.
_ROUNDS = 3


class Sampled(Protocol):
    def run_sample(self) -> Floats:
        """Does a small, typical piece of work, the same each time. Devices and kernels are compared on it."""


Runner = TypeVar("Runner", bound=Sampled)


@dataclass(frozen=True, slots=True)
class Opened(Generic[Runner]):
    runner: Runner
    facts: ModelFacts


def open_runner(
    folder: ModelFolder,
    options: ModelOptions,
    report: Report,
    build: Callable[[Compiler], Runner],
    engine: str,
    context_length: int,
) -> Opened[Runner]:
    """`engine` and `context_length` are only passed on to the facts."""
    bound_kernel_cache(options)
    core, graphs, size = ov.Core(), folder.files("openvino_*model.xml"), weight_bytes(folder.path)
    memory.require_room_to_serve(folder.name, size)
    weights = weigh(read_graph(core, path) for path in graphs)

    def measure(library: Library) -> Verdict:
        compilers = (Compiler(core, folder.path, "CPU", options, cached=False, kernels=one) for one in (library, None))
        return _compare(*map(build, compilers))

    def open_on(device: str, serves: bool = True) -> tuple[Runner, Compiler]:
        identity = [graph_identity(path) for path in graphs]
        is_native = device == "CPU" and serves
        kernels = choose_by(measure, identity, folder, weights.format, options, report) if is_native else None
        try:
            runner = build(compiler := Compiler(core, folder.path, device, options, kernels=kernels))
            runner.run_sample()  # each graph's first run is slow
        except RuntimeError as error:
            raise StartupError(
                f"Cannot run {folder.name} on {device}: {gist(error)}; check --device, --precision and --ov-config."
            ) from error
        return runner, compiler

    report(f"Compiling {folder.name}")
    reference = cache(lambda: open_on("CPU", serves=False)[0].run_sample().copy())
    runner, compiler = choose_device(
        device_for_kernels(options),
        core.available_devices,
        open_on,
        lambda: lambda opened: _error(opened[0].run_sample(), reference()) <= _TOLERANCE,
    )
    precision = compiler.config.get("INFERENCE_PRECISION_HINT", "f16")  # a GPU's default
    kernels = f"native {compiler.kernels.name}" if compiler.kernels else "openvino"
    identity = weights_digest(folder, options.cache_dir), folder.config, ov.__version__, installation.version()
    settings = compiler.device, precision, kernels, sorted(options.ov_config.items())
    facts = ModelFacts(
        vocabulary_size=folder.text_config.get("vocab_size", 0),
        context_length=context_length,
        engine=engine,
        device=compiler.device,
        devices=list(core.available_devices),
        precision=precision,
        kernels=kernels,
        weights=weights.format,
        parameters=weights.count,
        size_bytes=size,
        digest=hashlib.sha256(repr((identity, settings)).encode()).hexdigest(),
    )
    return Opened(runner, facts)


def _compare(own: Sampled, theirs: Sampled) -> Verdict:
    seconds, results = [math.inf, math.inf], []
    for index, runner in [(0, own), (1, theirs)] * _ROUNDS:
        began = monotonic()
        results.append(runner.run_sample().copy())
        seconds[index] = min(seconds[index], monotonic() - began)
    return Verdict(_error(*results[:2]) / _TOLERANCE, seconds[1] / seconds[0])


def _error(result: Floats, expected: Floats) -> float:
    return float(np.nan_to_num(np.linalg.norm(result - expected) / np.linalg.norm(expected), nan=np.inf))
