"""The trial of a cross-encoder."""

import time

from vinotap_service.cli.trials import Trials
from vinotap_service.cli.trials.embedding import ANSWER, DOCUMENTS, QUERY
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.models.tasks import Task
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.encode.rerank import Ranking, RerankRequest, rerank
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller, ModelCard


def trials(card: ModelCard) -> Trials:
    return {"ranking": _ranking}


async def speed(service: Service) -> str:
    began, documents = time.monotonic(), DOCUMENTS * 32
    tokens, seconds = (await _rerank(service, documents)).prompt_tokens, time.monotonic() - began
    return f"{tokens / seconds:.0f} tokens/s, {len(documents) / seconds:.0f} short documents/s"


async def _ranking(service: Service) -> tuple[bool, str]:
    best, second, *_ = (await _rerank(service, DOCUMENTS)).results
    first = DOCUMENTS[best.index]
    return first == ANSWER, f"first with a score of {best.score:.2f} against {second.score:.2f}  {first[:60]!r}"


async def _rerank(service: Service, documents: list[str]) -> Ranking:
    request, caller = RerankRequest(QUERY, documents, truncate=True), Caller()
    async with service.lease_task(Task.RERANK, EncoderModel, ModelRequest(""), caller) as model:
        return await rerank(request, model, Meter(model, caller, time.monotonic()))
