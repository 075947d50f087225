"""The text that ranks are fitted on and judged by."""

import asyncio
import hashlib
import io
from itertools import cycle, product

from PIL import Image, ImageDraw, ImageFont

from vinotap_service.chat.messages import Message, Picture
from vinotap_service.engine.job import Failed, Job, Prompt, Token
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import StartupError
from vinotap_service.models.loading import LoadedModel
from vinotap_service.models.variants.ranks import Samples
from vinotap_service.serving.model import ServedModel
from vinotap_service.serving.request import RawPrompt, Request

_LENGTH = 256
_MOST_PIECES, _FEWEST_PIECES = 120, 5
_UNSEEN_EVERY = 9  # odd, so that the unseen pieces are of both kinds
_TASKS = (
    *("Write a story about", "Explain in detail", "Give practical advice on", "Write a Python program about"),
    *("Set and solve a maths problem about", "Write a formal letter about"),
)
# Answers alone are too much alike: a rank fitted on them doubles the perplexity of other text.
_OPENINGS = (
    *("The", "In 1", "A", "I", "When", "def", "import", "Chapter", "Q:", "This"),
    *("We", "Abstract", "How", "1.", "If", "For", "It", "On", "As", "There"),
)
_TOPICS = (
    *("the sea", "a bank's interest rates", "the Roman empire", "prime numbers", "cooking for a family"),
    *("how vaccines work", "a football match", "renting a flat", "the orbits of planets", "learning the piano"),
)


def source_of(text: str | None) -> str:
    return hashlib.sha256(text.encode()).hexdigest() if text is not None else ""


def gather(loaded: LoadedModel, served: ServedModel, text: str | None) -> Samples:
    """From `text`, else written by the model itself."""
    length = min(_LENGTH, loaded.context_length)
    if text is None:
        pieces = _written(served, length)
    else:
        start = served.tokenizer.encode("", 1, add_start=True)
        tokens = served.tokenizer.encode(served.tokenizer.escape(text), len(text.encode()) + 1)
        count, size = min(len(tokens) // length, _MOST_PIECES), length - len(start)
        if count < _FEWEST_PIECES:
            raise StartupError(f"--calibration has {len(tokens)} tokens; give at least {_FEWEST_PIECES * length}.")
        pieces = [Prompt(start + tokens[index * (len(tokens) // count) :][:size]) for index in range(count)]
    unseen = pieces[::-_UNSEEN_EVERY]
    calibration = [piece for index, piece in enumerate(reversed(pieces)) if index % _UNSEEN_EVERY]
    drawn = _about_pictures(served) if served.card.vision else []
    return Samples(calibration + _continued(served, drawn, length), unseen, source_of(text))


def _written(served: ServedModel, length: int) -> list[Prompt]:
    """Answers to tasks, and free writing, in turn."""
    requests = []
    for (topic, task), opening in zip(product(_TOPICS, _TASKS), cycle(_OPENINGS)):
        asked = f"{task} {topic}."
        chat = Request([Message("user", (asked,))])
        requests += [chat if served.card.chat_template else Request(prompts=[RawPrompt(asked)])]
        requests += [Request(prompts=[RawPrompt(opening)])]
    return _continued(served, requests, length)


def _about_pictures(served: ServedModel) -> list[Request]:
    """Without these, the units that only pictures use would be dropped."""
    requests = []
    for index, colour in enumerate(("white", "yellow", "skyblue", "white", "pink", "white")):
        image, file = Image.new("RGB", (512, 512), colour), io.BytesIO()
        words = _TOPICS[index] if index % 2 else str(7919 * (index + 1) % 10_000)
        ImageDraw.Draw(image).text((40, 60 * index + 40), words, "black", ImageFont.load_default(120 - 18 * index))
        image.save(file, "PNG")
        requests.append(Request([Message("user", (Picture(file.getvalue(), "low"), "What is written here?"))]))
    return requests


def _continued(served: ServedModel, requests: list[Request], length: int) -> list[Prompt]:
    async def prompts() -> list[Prompt]:
        return [(await served.plan(request))[0].job.prompt for request in requests]

    written: dict[Job, list[int]] = {}
    for seed, prompt in enumerate(asyncio.run(prompts())):
        job = Job(prompt, Sampling(top_p=0.98, seed=seed), max(length - len(prompt.tokens), 0))
        written[job] = list(prompt.tokens)
        served.engine.submit(job)
    while not served.engine.idle:
        for job, update in served.engine.step():
            if isinstance(update, Failed):
                raise update.cause
            written[job] += [update.id] if isinstance(update, Token) else []
    return [Prompt(tokens, job.prompt.tiles) for job, tokens in written.items()]
