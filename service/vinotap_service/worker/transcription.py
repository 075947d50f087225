"""The worker of a speech model."""

from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.transcription import TranscriptionEngine
from vinotap_service.models.speech.runner import open_whisper
from vinotap_service.models.speech.tokens import SpeechTokenizer
from vinotap_service.models.store.files import read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.processes.channel import Channel
from vinotap_service.worker.base import Worker


def speech_worker(channel: Channel, folder: ModelFolder, options: ModelOptions) -> Worker:
    tokenizer = SpeechTokenizer(folder, read_tokenizer(folder, options.cache_dir))  # the loader has cached it
    opened = open_whisper(folder, options, channel.send)
    return Worker(channel, TranscriptionEngine(opened.runner, tokenizer.tokens, tokenizer.token_bytes), opened.facts)
