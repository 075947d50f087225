"""The worker process: loads one model, and serves the service's messages until it is killed."""

import gc

from vinotap_service.engine.encoding import EncodingEngine
from vinotap_service.models.encoders.loading import load_encoder
from vinotap_service.models.loading import load_draft, load_model
from vinotap_service.models.runtime import memory
from vinotap_service.models.tasks import Task
from vinotap_service.processes.channel import Channel
from vinotap_service.worker import protocol
from vinotap_service.worker.base import Worker
from vinotap_service.worker.generation import GenerationWorker
from vinotap_service.worker.transcription import speech_worker


def main(channel: Channel) -> None:
    worker = _load(channel.receive(), channel)
    gc.collect()
    gc.freeze()  # a later collection stops every stream, and need not visit all that was imported
    memory.give_back()
    worker.serve()


def _load(load: protocol.Load, channel: Channel) -> Worker:
    options, report = load.settings.options, channel.send
    match load.task:
        case Task.EMBED | Task.RERANK:
            encoder = load_encoder(load.folder, load.settings, report)
            return Worker(channel, EncodingEngine(encoder.runner, load.settings.serving.step_tokens), encoder.facts)
        case Task.TRANSCRIBE:
            return speech_worker(channel, load.folder, options)
        case _:
            loaded = load_model(options, report, load.variants, load.adapters)
            return GenerationWorker(channel, loaded, load_draft(loaded, options, report), load.settings.serving)
