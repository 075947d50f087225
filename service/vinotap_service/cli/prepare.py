"""`vinotap prepare`, also called `pull`."""

import logging

from vinotap_service.config.schema import Settings
from vinotap_service.host.fetching import fetch
from vinotap_service.models.encoders.loading import load_encoder
from vinotap_service.models.loading import load_draft, load_model
from vinotap_service.models.speech.runner import open_whisper
from vinotap_service.models.tasks import Task

log = logging.getLogger(__name__)


def prepare(settings: Settings) -> int:
    for model in settings.models:
        files = fetch(model, log.info)
        # Loading verifies and compiles them.
        match files.task:
            case Task.EMBED | Task.RERANK:
                load_encoder(files.folder, model, log.info)
            case Task.TRANSCRIBE:
                open_whisper(files.folder, model.options, log.info)
            case _:
                load_draft(load_model(model.options, log.info, files.variants, files.adapters), model.options)
        for rank, one in files.rank_figures.items():
            facts = one["tokens_per_second"], one["perplexity"], 100 * one["top_token_agreement"]
            log.info("Rank %2d: %.1f tokens/s, perplexity %.2f, %.1f%% of top tokens as at rank 16", rank, *facts)
        print(files.folder.path, flush=True)
    return 0
