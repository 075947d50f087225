"""Builds a model's lower ranks, from the text that they are fitted on and judged by."""

import asyncio
import hashlib
import io

from PIL import Image, ImageDraw, ImageFont

from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.config.schema import Limits, ModelSettings
from vinotap_service.engine.core import Engine
from vinotap_service.engine.job import Prompt
from vinotap_service.errors import StartupError
from vinotap_service.models.loading import load_model
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.files import ModelFiles
from vinotap_service.models.store.preparation import Report
from vinotap_service.models.store.quantization import corpus
from vinotap_service.models.variants.ranks import Ranks, Samples
from vinotap_service.processes.helpers import Helpers
from vinotap_service.tasks.processor import Processor
from vinotap_service.worker.generation import new_engine

_MOST_PIECES = 120
_UNSEEN_EVERY = 9  # odd, so that the unseen pieces are of both kinds


def build_missing_ranks(files: ModelFiles, settings: ModelSettings, text: str | None, report: Report) -> Ranks:
    """They are fitted on `text`, else on the model's own writing."""
    ranks, source = (
        Ranks(files.folder, settings.options),
        hashlib.sha256(text.encode()).hexdigest() if text is not None else "",
    )
    if missing := ranks.missing(list(settings.ranks.ranks), source):
        loaded = load_model(settings.options, report)
        if not isinstance(loaded.runner, PagedRunner):
            raise StartupError(
                f"{files.folder.name} runs on the fallback engine, which has no ranks; leave out --ranks."
            )
        report(f"Building the ranks {', '.join(map(str, missing))}; this happens once")
        processor = Processor(files, loaded.facts, settings, Limits(), Helpers(), expand=None)
        writer = _Writer(processor, new_engine(loaded, settings.serving), loaded.context_length)
        pieces = _gather(writer, text, sees=loaded.runner.image_tokens is not None)
        ranks.build(missing, Samples(*pieces, source), loaded.runner, report)
    return ranks


class _Writer:
    def __init__(self, processor: Processor, engine: Engine, context: int) -> None:
        self.processor, self.length = processor, min(corpus.PIECE_TOKENS, context)
        self._engine, self._context = engine, context

    def continued(self, openings: list[Message | str]) -> list[Prompt]:
        return corpus.continued(self._engine, [asyncio.run(self._prompt(one)) for one in openings], self.length)

    async def _prompt(self, opening: Message | str) -> Prompt:
        if isinstance(opening, str):
            return await self.processor.raw_prompt(opening, self._context)
        return (await self.processor.chat_prompts(Chat([opening]), self._context))[0]


def _gather(writer: _Writer, text: str | None, sees: bool) -> tuple[list[Prompt], list[Prompt]]:
    """The pieces to fit on, and those to judge by."""
    tokenizer, length = writer.processor.tokenizer, writer.length
    if text is None:
        pieces = writer.continued(_openings(chats=writer.processor.template is not None))
    else:
        start = tokenizer.encode("", 1, add_start=True)
        tokens = tokenizer.encode(tokenizer.escape(text), len(text.encode()) + 1)
        pieces = list(map(Prompt, corpus.cut(tokens, start, length, _MOST_PIECES)))
    unseen = pieces[::-_UNSEEN_EVERY]
    calibration = [piece for index, piece in enumerate(reversed(pieces)) if index % _UNSEEN_EVERY]
    return calibration + writer.continued(_about_pictures() if sees else []), unseen


def _openings(chats: bool) -> list[Message | str]:
    """Tasks to answer, and words to write on from, in turn."""
    openings: list[Message | str] = []
    for task, word in corpus.openings():
        openings += [Message("user", (task,)) if chats else task, word]
    return openings


def _about_pictures() -> list[Message | str]:
    """Without these, the units that only images use would be dropped."""
    questions: list[Message | str] = []
    for index, colour in enumerate(("white", "yellow", "skyblue", "white", "pink", "white")):
        image, file = Image.new("RGB", (512, 512), colour), io.BytesIO()
        words = corpus.TOPICS[index] if index % 2 else str(7919 * (index + 1) % 10_000)
        ImageDraw.Draw(image).text((40, 60 * index + 40), words, "black", ImageFont.load_default(120 - 18 * index))
        image.save(file, "PNG")
        questions.append(Message("user", (Picture(file.getvalue(), "low"), "What is written here?")))
    return questions
