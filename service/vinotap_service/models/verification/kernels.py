"""Chooses whose kernels run a model. The native ones must agree with OpenVINO's, and for `auto` be faster."""

import json
import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import monotonic

import numpy as np
import openvino as ov

from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.families import family_of
from vinotap_service.models.runtime.cache_sizes import CacheShape
from vinotap_service.models.runtime.compiler import Compiler, code_digest, device_config, graph_identity
from vinotap_service.models.runtime.kernels.build import KernelsUnavailableError, best_instruction_set, build
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.entries import CacheError, build_once, entry_name
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report, weight_bytes
from vinotap_service.models.variants.adapters import Adapters
from vinotap_service.models.verification.sample import difference, sample_tokens, sliding_window

log = logging.getLogger(__name__)

# Both round activations to 8 bits, each in its own way, which alone gives 0.3 to 0.5. A wrong graph gives 2 or more.
_TOLERANCE = 1.0
_PROMPT, _OTHER_PROMPTS = 48, (7, 19, 30)  # tokens; each of the others keeps within one block
_BATCH = 1 + len(_OTHER_PROMPTS)
_ROUNDS, _IMAGE_ROUNDS = 4, 2
_BOTH_FIT = 4  # times the weights: each kernel's own copy, and the file

Open = Callable[[Library | None], PagedRunner]


@dataclass(frozen=True, slots=True)
class Verdict:
    error: float  # as a share of what is allowed: for logits, their spread
    speedup: float


def choose_kernels(
    folder: ModelFolder, graph: Path, weights: str, adapters: Adapters, options: ModelOptions, report: Report
) -> Library | None:
    """For a model that generates text, on the CPU. None stands for OpenVINO's own."""
    window = sliding_window(folder.text_config, folder.context_length(options.max_context))
    measure = partial(_measure, folder, graph, adapters, options)
    return choose_by(measure, (graph_identity(graph), adapters.digest, window), folder, weights, options, report)


def choose_by(
    measure: Callable[[Library], Verdict],
    identity: object,
    folder: ModelFolder,
    weights: str,
    options: ModelOptions,
    report: Report,
) -> Library | None:
    """For any model. `identity` changes with whatever of the model the verdict depends on."""
    if options.kernels == "openvino":
        return None
    level = logging.DEBUG
    try:
        if why := _why_unsuitable(weights, options):
            raise KernelsUnavailableError(why)
        if not (instructions := best_instruction_set()):
            raise KernelsUnavailableError("they need Linux and an x86 CPU with AVX2")
        level = logging.WARNING
        library = Library(build(instructions, options.cache_dir, report), instructions.name)
        verdict = _verdict(measure, identity, folder, library, options, report)
        if verdict.error > _TOLERANCE:
            raise KernelsUnavailableError("their results differ from OpenVINO's")
    except Exception as error:  # an unfamiliar graph can fail in any way, and OpenVINO still runs it
        why = (str(error) if isinstance(error, StartupError) else gist(error)).rstrip(".")
        if options.kernels == "native":
            raise StartupError(f"{folder.name} cannot run with --kernels native: {why}.") from error
        log.log(level, "%s runs on OpenVINO's kernels, since the native ones cannot be used: %s", folder.name, why)
        return None
    log.debug("The native kernels are %.2f times as fast, and differ by %.2g", verdict.speedup, verdict.error)
    return library if options.kernels == "native" or verdict.speedup > 1 else None


def _why_unsuitable(weights: str, options: ModelOptions) -> str:
    config = device_config("CPU", options)
    if weights not in ("int8", "int4"):
        return f"they take int8 or int4 weights, and it has {weights}"
    if config["INFERENCE_PRECISION_HINT"] != "f32":
        return "they need --precision f32"
    if "DYNAMIC_QUANTIZATION_GROUP_SIZE" in options.ov_config:
        return "they do not follow DYNAMIC_QUANTIZATION_GROUP_SIZE in --ov-config"
    return ""


def _verdict(
    measure: Callable[[Library], Verdict],
    model: object,
    folder: ModelFolder,
    library: Library,
    options: ModelOptions,
    report: Report,
) -> Verdict:
    """It is found once for each model and CPU, and then read from the cache."""
    core, found = ov.Core(), None

    def compare() -> Verdict:
        report(f"Comparing the native kernels with OpenVINO's on {folder.name}; this happens once")
        return measure(library)

    def write(target: Path) -> None:
        nonlocal found
        (target / "verdict").write_text(json.dumps(asdict(found := compare())))

    cpu = core.get_property("CPU", "FULL_DEVICE_NAME"), len(os.sched_getaffinity(0)), os.getenv("ONEDNN_MAX_CPU_ISA")
    identity = model, code_digest(), cpu, library.path.parent.name, device_config("CPU", options)
    entry = options.cache_dir / "checks" / entry_name(f"{folder.name}-kernels", identity)
    try:
        build_once(entry, write, owner=folder.path)
    except CacheError as error:
        log.warning("The choice of kernels is not cached. %s", error)
        return found or compare()
    return Verdict(**json.loads((entry / "verdict").read_text()))


def _measure(folder: ModelFolder, graph: Path, adapters: Adapters, options: ModelOptions, library: Library) -> Verdict:
    core, context = ov.Core(), folder.context_length(options.max_context)

    def size_cache(shape: CacheShape) -> tuple[int, list[CacheSpec]]:
        blocks = _BATCH + 2
        return blocks * shape.block_size, [replace(spec, block_count=blocks) for spec in shape.groups(blocks)]

    def open_with(kernels: Library | None) -> PagedRunner:
        compiler = Compiler(core, folder.path, "CPU", options, cached=False, kernels=kernels)
        return PagedRunner(family_of(folder)(folder, compiler), compiler, context, size_cache, adapters, graph)

    tokens = sample_tokens(folder.text_config, context)[:_PROMPT]
    # Taking turns is fairer on a busy machine, but needs room for both.
    if resources.available_memory() > _BOTH_FIT * weight_bytes(folder.path):
        own, theirs = _try([open_with(library), open_with(None)], tokens)
    else:
        [own], [theirs] = (_try([open_with(kernels)], tokens) for kernels in (library, None))
    error = max(difference(result, theirs.results[name]) for name, result in own.results.items())
    return Verdict(error, geometric_mean(theirs.seconds[name] / fast for name, fast in own.seconds.items()))


@dataclass(slots=True)
class _Trial:
    results: dict[str, Floats]
    seconds: dict[str, float]  # the least for each kind of work


def _try(runners: list[PagedRunner], tokens: list[int]) -> list[_Trial]:
    trials = [_Trial({}, {}) for _ in runners]
    for round_ in range(_ROUNDS):
        for runner, trial in zip(runners, trials, strict=True):
            work = {name: partial(runner.run, step) for name, step in _steps(runner, tokens).items()}
            if round_ < _IMAGE_ROUNDS and (tile := runner.sample_tile()):
                work["image"] = partial(runner.encode, tile)
            for name, run in work.items():
                began = monotonic()
                result = run()
                trial.seconds[name] = min(trial.seconds.get(name, math.inf), monotonic() - began)
                trial.results.setdefault(name, result.copy())
    for trial in trials:  # a single row can rightly go to another expert, so it is not judged alone
        trial.results["batch"] = np.vstack([trial.results["batch"], trial.results.pop("decode")])
    return trials


def _steps(runner: PagedRunner, tokens: list[int]) -> dict[str, list[Chunk]]:
    """One prompt crosses a block, and every later row has a past. The last variant is an adapter, if there is any."""
    chunk, end = partial(Chunk, variant=runner.variants[-1]), len(tokens) - 2
    tables = tables_for(runner, [_BATCH + 1, _BATCH])
    others = [(tokens[-length:], tables_for(runner, [block])) for block, length in enumerate(_OTHER_PROMPTS)]
    return {
        "prefill": [chunk(tokens[:end], 0, tables, 5), *(chunk(past, 0, own, 0) for past, own in others)],
        "decode": [chunk(tokens[end : end + 1], end, tables, 1)],
        "batch": [
            *(chunk(tokens[:1], len(past), own, 1) for past, own in others),
            chunk(tokens[-1:], end + 1, tables, 1),
        ],
    }
