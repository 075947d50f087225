"""Gets a model and its adapters ready: downloads, converts, reads the tokenizer and builds ranks, each only once."""

from dataclasses import asdict, replace
from pathlib import Path

import jinja2

from vinotap_service.chat.jinja import compile_template
from vinotap_service.config.schema import ModelSettings
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.store.drafts import prepare_draft
from vinotap_service.models.store.files import ModelFiles, read_tokenizer
from vinotap_service.models.store.preparation import Report, peek_task, prepare
from vinotap_service.models.store.quantization import calibration_text, wants_gptq
from vinotap_service.models.tasks import Task, task_of
from vinotap_service.models.variants import variant_of
from vinotap_service.models.variants.sources import fetch_adapter
from vinotap_service.processes.channel import Channel
from vinotap_service.textfiles import read_text


def main(channel: Channel) -> None:
    """The loader process. It ends after one model, and with it whatever libraries the work imported."""
    channel.send(fetch(channel.receive(), channel.send))


def identify(channel: Channel) -> None:
    """A process that tells a model's task without fetching its weights."""
    channel.send(peek_task(channel.receive()))


def fetch(settings: ModelSettings, report: Report) -> ModelFiles:
    # The operator's files are read first, so that a bad one fails before a long conversion.
    wanted, options = list(settings.ranks.ranks), settings.options
    if options.calibration and not (wanted or wants_gptq(options)):
        raise StartupError("--calibration is for GPTQ and for ranks; set --weights int4 without rtn, or set --ranks.")
    if options.draft_model and not settings.serving.speculation:
        raise StartupError("--draft-model is for speculative decoding; leave it out, or set --speculation true.")
    text = calibration_text(options)
    template = settings.chat.chat_template and read_template(settings.chat.chat_template)
    sources, cache_dir = settings.adapters.adapter, options.cache_dir
    adapters = {name: fetch_adapter(name, source, cache_dir, report) for name, source in sources.items()}
    folder = prepare(options, report)
    tokenizer = read_tokenizer(folder, cache_dir)
    if (task := task_of(folder)) is not Task.GENERATE:  # flags hold for all models, and the rest are for generators
        unused = {"--adapter": adapters, "--chat-template": template, "--draft-model": options.draft_model}
        for flag in (flag for flag, value in {**unused, "--ranks": wanted}.items() if value):
            report(f"{flag} does not apply to {folder.name}, which can only {task.value}")
        return ModelFiles(folder, tokenizer)
    files = ModelFiles(folder, replace(tokenizer, chat_template=template or tokenizer.chat_template), adapters=adapters)
    if options.draft_model:
        files = replace(files, draft=prepare_draft(options, files, report))
    if not wanted:
        return files
    from vinotap_service.host.calibration import build_missing_ranks  # it imports OpenVINO

    ranks = build_missing_ranks(files, settings, text, report)
    figures = {rank: asdict(one) for rank, one in ranks.figures(wanted).items()}
    return replace(files, variants={variant_of(rank): ranks.graph(rank) for rank in wanted}, rank_figures=figures)


def read_template(path: Path) -> str:
    source = read_text(path, "--chat-template")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template {path} has an error in line {error.lineno}: {gist(error)}.") from None
    if "messages" not in source:
        raise StartupError(f"--chat-template {path} never uses `messages`; give a Jinja chat template.")
    return source
