"""Loads an embedding model or a cross-encoder."""

from dataclasses import replace

import openvino as ov

from vinotap_service.config.schema import ModelSettings
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.decoder import DecoderRunner
from vinotap_service.models.encoders.modules import read_modules
from vinotap_service.models.encoders.runner import GRAPH, WholeTextRunner
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import read_graph
from vinotap_service.models.runtime.opening import Opened, open_runner
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report
from vinotap_service.models.variants.adapters import Adapters
from vinotap_service.models.verification.paging import find_disagreement

Runner = WholeTextRunner | DecoderRunner


def load_encoder(folder: ModelFolder, settings: ModelSettings, report: Report) -> Opened[Runner]:
    options, graph = settings.options, folder.path / GRAPH
    modules, has_cache = read_modules(folder, options), bool(read_graph(ov.Core(), graph).get_variables())
    if has_cache and (why := find_disagreement(folder, graph, Adapters({}), options, report)):
        raise StartupError(f"{folder.name} cannot run with a paged cache: {why}; give IR for feature-extraction.")

    def build(compiler: Compiler) -> Runner:
        if has_cache:
            return DecoderRunner(folder, modules, options, settings.serving.step_tokens, compiler)
        return WholeTextRunner(folder, modules, compiler)

    opened = open_runner(folder, options, report, build, "encoder", modules.max_length)
    runner = opened.runner
    facts = replace(
        opened.facts,
        context_length=runner.max_length,
        dimensions=runner.run_sample().shape[1] if modules.pooling else 0,
        cache_bytes=runner.cache_bytes if isinstance(runner, DecoderRunner) else 0,
    )
    return Opened(runner, facts)
