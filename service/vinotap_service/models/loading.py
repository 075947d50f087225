"""Loads a model: its folder and its runner. It never loads the tokenizer, which would import transformers."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import openvino as ov

from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.runner import Chunk, Draft, tables_for
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.capabilities import ModelFacts
from vinotap_service.models.families import family_of
from vinotap_service.models.families.vision import VisionFamily
from vinotap_service.models.runtime import memory
from vinotap_service.models.runtime.cache_sizes import CacheShape
from vinotap_service.models.runtime.compiler import Compiler, bound_kernel_cache
from vinotap_service.models.runtime.devices import device_for_kernels, open_on_best_device
from vinotap_service.models.runtime.fallback.runner import FallbackRunner
from vinotap_service.models.runtime.graph import Weights, read_graph, weigh
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.digest import weights_digest
from vinotap_service.models.store.drafts import draft_options
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report, prepare, weight_bytes
from vinotap_service.models.variants.adapters import Adapters
from vinotap_service.models.verification.export import why_not_compared
from vinotap_service.models.verification.kernels import choose_kernels
from vinotap_service.models.verification.paging import find_disagreement

log = logging.getLogger(__name__)

_TRIAL_PROMPT = [11, 23, 37, 41, 59]  # valid in any vocabulary
_DRAFT_VOCABULARY = 32_768  # tokenizers number their commonest tokens first


@dataclass(frozen=True, slots=True)
class LoadedModel:
    folder: ModelFolder
    runner: PagedRunner | FallbackRunner
    weights: Weights
    size_bytes: int
    context_length: int
    digest: str  # changes with all that affects results

    @property
    def facts(self) -> ModelFacts:
        stated = "capabilities", "image_tokens", "vocabulary_size", "cache_bytes", "engine", "device", "precision"
        return ModelFacts(
            **{name: getattr(self.runner, name) for name in stated},
            context_length=self.context_length,
            kernels=self.runner.kernels,
            blocks=self.runner.block_count,
            devices=list(ov.Core().available_devices),
            weights=self.weights.format,
            parameters=self.weights.count,
            size_bytes=self.size_bytes,
            digest=self.digest,
        )


def load_model(
    options: ModelOptions,
    report: Report = log.info,
    variants: Mapping[str, Path] = {},
    adapters: Mapping[str, Path] = {},
    vocabulary: int | None = None,
) -> LoadedModel:
    """`variants` has the graph of each, and `adapters` the folder of each. A draft needs only `vocabulary` logits."""
    bound_kernel_cache(options)
    folder = prepare(options, report, verify=False)  # the loader has just read the files for their checksums
    size = weight_bytes(folder.path)
    memory.require_room_to_serve(folder.name, size)
    language_graph, lora = folder.path / family_of(folder).language_graph, Adapters(adapters)
    weights = _weigh(language_graph, folder)
    if options.weights != "int8" and weights.format != options.weights:
        log.warning("%s is served with the %s weights that its IR has", folder.name, weights.format)
    if left_out := why_not_compared(folder):
        report(f"The export of {folder.name} was not compared with transformers: {left_out}")
    context = folder.context_length(options.max_context)
    runner: PagedRunner | FallbackRunner
    why = _reason_to_fall_back(folder, language_graph, lora, options, report)
    paged_only = {"--ranks": variants, "--adapter": adapters, "--kernels native": options.kernels == "native"}
    if why and (flag := next(filter(paged_only.get, paged_only), "")):
        raise StartupError(f"{folder.name} runs on the fallback engine ({why}), so leave out {flag}.")
    if why and not installation.has_extra("convert"):
        raise StartupError(
            f"{folder.name} runs on the fallback engine ({why}), which needs torch; "
            f"install {installation.advice('convert')}."
        )
    for name, graph in variants.items():
        if wrong := find_disagreement(folder, graph, lora, options, report):
            raise StartupError(f"{folder.name} cannot run as {name}: {wrong}; leave out --ranks.")
    report(f"Compiling {folder.name}")
    if why:
        log.warning("%s is served by optimum-intel, one request at a time and with no cache: %s", folder.name, why)
        runner = FallbackRunner(folder, options, context)
    else:
        kernels = partial(choose_kernels, folder, language_graph, weights.format, lora, options, report)
        runner = _open_paged(folder, language_graph, lora, options, size, kernels, vocabulary)
        for name, graph in variants.items():
            memory.require_room_to_serve(name, graph.with_suffix(".bin").stat().st_size)
            runner.add_variant(name, graph)
        if runner.capacity < context:
            context = runner.capacity
            log.warning("The cache holds %d tokens, which limits the context; --kv-cache-mb sets its size", context)
    identity = (
        (weights_digest(folder, options.cache_dir), lora.digest, folder.config, ov.__version__, installation.version()),
        (why, runner.device, runner.precision, runner.kernels, sorted(options.ov_config.items())),
    )
    return LoadedModel(folder, runner, weights, size, context, hashlib.sha256(repr(identity).encode()).hexdigest())


def load_draft(target: LoadedModel, options: ModelOptions, report: Report = log.info) -> Draft | None:
    if not options.draft_model:
        return None
    if not isinstance(target.runner, PagedRunner):
        raise StartupError(f"{target.folder.name} runs on the fallback engine, so leave out --draft-model.")
    own = replace(draft_options(options), max_context=target.context_length, device=target.runner.device)
    draft = load_model(own, report, vocabulary=_DRAFT_VOCABULARY)
    if not isinstance(draft.runner, PagedRunner):
        raise StartupError(f"--draft-model {draft.folder.name} runs only on the fallback engine; choose another.")
    if draft.weights.count > 1.1 * target.weights.count:  # the counts include scales, of which int4 has more
        raise StartupError(f"--draft-model {draft.folder.name} is larger than {target.folder.name}; swap them.")
    known_tokens = draft.folder.text_config.get("vocab_size", draft.runner.vocabulary_size)
    return Draft(draft.runner, draft.context_length, known_tokens, target.runner.vocabulary_size)


def _weigh(language_graph: Path, folder: ModelFolder) -> Weights:
    core = ov.Core()
    others = [path for path in folder.files("openvino_*model.xml") if path != language_graph]
    return weigh(read_graph(core, path) for path in (language_graph, *others))


def _reason_to_fall_back(
    folder: ModelFolder, graph: Path, adapters: Adapters, options: ModelOptions, report: Report
) -> str:
    if options.engine == "optimum":
        return "--engine says so"
    if family_of(folder) is VisionFamily:
        why = f"the paged engine cannot prepare the images of the type {folder.model_type}"
    else:
        why = find_disagreement(folder, graph, adapters, options, report)
    if why and options.engine == "paged":
        raise StartupError(f"{folder.name} cannot run with --engine paged: {why}; leave the flag out.")
    return why


def _open_paged(
    folder: ModelFolder,
    graph: Path,
    adapters: Adapters,
    options: ModelOptions,
    size: int,
    cpu_kernels: Callable[[], Library | None],
    vocabulary: int | None,
) -> PagedRunner:
    core, context = ov.Core(), folder.context_length(options.max_context)

    def open_on(device: str, serves: bool = True) -> PagedRunner:
        kernels = cpu_kernels() if device == "CPU" and serves else None
        compiler = Compiler(core, folder.path, device, options, kernels=kernels)

        def size_cache(shape: CacheShape) -> tuple[int, list[CacheSpec]]:
            return shape.fit(options.kv_cache_mb, compiler.free_memory(size))

        try:
            family = family_of(folder)(folder, compiler)
            runner = PagedRunner(family, compiler, context, size_cache, adapters, graph, vocabulary)
            for tokens in (_TRIAL_PROMPT[: runner.block_size], _TRIAL_PROMPT[:1]):  # each graph's first run is slow
                runner.run([Chunk(tokens, 0, tables_for(runner, [0]), 1)])
        except RuntimeError as error:
            raise StartupError(
                f"Cannot run {folder.name} on {device}: {gist(error)}; check --device, --precision and --ov-config."
            ) from error
        return runner

    wanted = device_for_kernels(options)
    return open_on_best_device(wanted, core.available_devices, open_on, _TRIAL_PROMPT, partial(open_on, serves=False))
