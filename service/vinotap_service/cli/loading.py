"""Loads the model that the settings describe. Importing this takes seconds."""

import gc
import logging
from dataclasses import replace
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from vinotap_service.cli.settings import Settings
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.errors import StartupError, gist
from vinotap_service.limits import Limits
from vinotap_service.models.loading import LoadedModel, load_model
from vinotap_service.models.options import ModelOptions
from vinotap_service.models.runtime import memory
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report
from vinotap_service.models.variants import variant_of
from vinotap_service.models.variants.ranks import Figures, Ranks
from vinotap_service.serving import calibration
from vinotap_service.serving.entropy import EntropyOptions
from vinotap_service.serving.model import ServedModel, ServingOptions
from vinotap_service.serving.options import SamplingOptions
from vinotap_service.serving.shaping import ThinkingOptions
from vinotap_service.textfiles import read_text

log = logging.getLogger(__name__)


def load_served_model(settings: Settings, report: Report = log.info) -> ServedModel:
    loaded, figures = _load(settings, report)
    served = ServedModel(loaded, _serving_options(settings))
    served.rank_figures = figures
    if loaded.runner.engine == "paged":
        served.probe_costs(loaded)
    gc.collect()
    gc.freeze()  # a later collection stops every stream, and need not visit all that was imported
    memory.give_back()
    return served


def prepare(settings: Settings) -> int:
    loaded, figures = _load(settings, log.info)
    for rank, one in figures.items():
        facts = one.tokens_per_second, one.perplexity, 100 * one.top_token_agreement
        log.info("Rank %2d: %.1f tokens/s, perplexity %.2f, %.1f%% of top tokens as at rank 16", rank, *facts)
    print(loaded.folder.path)
    return 0


def _load(settings: Settings, report: Report) -> tuple[LoadedModel, dict[int, Figures]]:
    if settings.calibration and not settings.ranks:
        raise StartupError("--calibration is for building ranks; set --ranks too.")
    text = read_text(settings.calibration, "--calibration") if settings.calibration else None
    _serving_options(settings)  # so that a bad template fails before a long conversion
    options, wanted = settings.part(ModelOptions), list(settings.ranks)
    loaded = load_model(options, report)
    if not wanted:
        return loaded, {}
    if not isinstance(runner := loaded.runner, PagedRunner):
        raise StartupError(f"{settings.model} runs on the fallback engine, which has no ranks; leave out --ranks.")
    ranks = Ranks(loaded.folder, options)
    if missing := ranks.missing(wanted, calibration.source_of(text)):
        report(f"Building the ranks {', '.join(map(str, missing))}; this happens once")
        # A folder of its own, since a served model takes its tokenizer over.
        writer = replace(loaded, folder=ModelFolder(loaded.folder.path, loaded.folder.name, loaded.folder.trusted))
        ranks.build(missing, calibration.gather(writer, ServedModel(writer, ServingOptions("")), text), runner, report)
    for rank in [rank for rank in wanted if variant_of(rank) not in runner.variants]:
        memory.require_room_to_serve(f"rank {rank}", ranks.graph(rank).with_suffix(".bin").stat().st_size)
        runner.add_variant(variant_of(rank), ranks.graph(rank))
    return loaded, ranks.figures(wanted)


def _serving_options(settings: Settings) -> ServingOptions:
    return ServingOptions(
        name=settings.model_name or settings.model,
        limits=settings.part(Limits),
        defaults=settings.part(SamplingOptions),
        budget=settings.part(SchedulerConfig),
        thinking=settings.part(ThinkingOptions),
        image_cache_mb=settings.image_cache_mb,
        image_hosts=settings.allow_image_host,
        chat_template=read_template(settings.chat_template) if settings.chat_template else None,
        entropy=settings.part(EntropyOptions, "entropy_"),
        suggestion_context=settings.suggestion_context,
        min_rank=settings.min_rank,
    )


def read_template(path: Path) -> str:
    source = read_text(path, "--chat-template")
    try:
        render_jinja_template([], chat_template=source)  # with no chats, this only compiles
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template {path} has an error in line {error.lineno}: {gist(error)}.") from None
    if "messages" not in source:
        raise StartupError(f"--chat-template {path} never uses `messages`; give a Jinja chat template.")
    return source
