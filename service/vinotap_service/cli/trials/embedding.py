"""The trials of an embedding model."""

import time

import numpy as np

from vinotap_service.cli.trials import Trials
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.models.tasks import Task
from vinotap_service.tasks.encode.embed import Embeddings, EmbedRequest, embed
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller, ModelCard

QUERY = "What is the capital of France?"
ANSWER = "Paris is the capital and the largest city of France."
DOCUMENTS = ["Bread is made from flour, water and yeast.", ANSWER, "The train to Oslo leaves at seven. " * 8]

_LEAST_COSINE = 0.999


def trials(card: ModelCard) -> Trials:
    return {"search": _search, "batch": _batch}


async def speed(service: Service) -> str:
    began, texts = time.monotonic(), DOCUMENTS * 32
    tokens, seconds = (await _embed(service, texts)).prompt_tokens, time.monotonic() - began
    return f"{tokens / seconds:.0f} tokens/s, {len(texts) / seconds:.0f} short texts/s"


async def _search(service: Service) -> tuple[bool, str]:
    [query] = (await _embed(service, [QUERY], "query")).vectors
    cosines = ((await _embed(service, DOCUMENTS)).vectors * query).sum(axis=1)
    nearest = DOCUMENTS[cosines.argmax()]
    return nearest == ANSWER, f"{len(query)} dimensions, nearest at a cosine of {cosines.max():.2f}  {nearest[:60]!r}"


async def _batch(service: Service) -> tuple[bool, str]:
    alone = np.vstack([(await _embed(service, [text])).vectors for text in DOCUMENTS])
    least = ((await _embed(service, DOCUMENTS)).vectors * alone).sum(axis=1).min()
    return least >= _LEAST_COSINE, f"a cosine of {least:.4f} between texts alone and together"


async def _embed(service: Service, texts: list[str], prompt_name: str = "document") -> Embeddings:
    request, caller = EmbedRequest([*texts], truncate=True, prompt_name=prompt_name, normalize=True), Caller()
    async with service.lease_task(Task.EMBED, EncoderModel, ModelRequest(""), caller) as model:
        return await embed(request, model, Meter(model, caller, time.monotonic()))
