"""EmbeddingService."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict

from vinotap.limits import require_counts
from vinotap.v1 import embedding_pb2 as pb
from vinotap.v1 import embedding_pb2_grpc
from vinotap.v1.generation_pb2 import Prompt, Timing
from vinotap_service.errors import invalid
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.models.tasks import Task
from vinotap_service.processes.threads import on_thread
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context
from vinotap_service.rpc.requests import given
from vinotap_service.tasks.encode.embed import Embeddings, EmbedRequest, embed
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.encode.rerank import RerankRequest, rerank
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller

_SMALL_VALUES = 16_384  # a larger reply is written off the event loop


class EmbeddingServicer(embedding_pb2_grpc.EmbeddingServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with handling("Embed", context, self._service) as caller:
            require_counts(request, self._service.limits)
            inputs, values = [_input(one, index) for index, one in enumerate(request.inputs)], given(request)
            options = values.get("dimensions"), request.truncate, request.prompt_name, values.get("normalize")
            (asked := EmbedRequest(inputs, *options)).check()
            async with self._lease(Task.EMBED, request, caller) as (model, meter):
                result = await embed(asked, model, meter)
                reply = _write(result) if result.vectors.size <= _SMALL_VALUES else await on_thread(_write, result)
                reply.MergeFrom(pb.EmbedResponse(model=model.card.id, timing=_finish(meter, caller)))
                return reply

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with handling("Rerank", context, self._service) as caller:
            require_counts(request, self._service.limits)
            values = given(request)
            options = values.get("top_n"), request.truncate, values.get("max_tokens_per_document")
            (asked := RerankRequest(request.query, list(request.documents), *options)).check()
            async with self._lease(Task.RERANK, request, caller) as (model, meter):
                ranking = await rerank(asked, model, meter)
                return pb.RerankResponse(model=model.card.id, timing=_finish(meter, caller), **asdict(ranking))

    @asynccontextmanager
    async def _lease(
        self, task: Task, request: pb.EmbedRequest | pb.RerankRequest, caller: Caller
    ) -> AsyncIterator[tuple[EncoderModel, Meter]]:
        arrived, wanted = time.monotonic(), ModelRequest(request.model, given(request).get("keep_alive_seconds"))
        async with self._service.lease_task(task, EncoderModel, wanted, caller) as model:
            yield model, Meter(model, caller, arrived)


def _input(prompt: Prompt, index: int) -> str | list[int]:
    if not prompt.WhichOneof("kind"):
        raise invalid(f"inputs[{index}]", "needs text or tokens")
    return prompt.text if prompt.HasField("text") else list(prompt.tokens.ids)


def _write(result: Embeddings) -> pb.EmbedResponse:
    reply = pb.EmbedResponse(prompt_tokens=result.prompt_tokens)
    for vector, truncated in zip(result.vectors, result.truncated, strict=True):
        reply.embeddings.add(values=vector.tolist(), truncated=truncated)
    return reply


def _finish(meter: Meter, caller: Caller) -> Timing:
    timing, caller.facts["prompt_tokens"] = meter.finish(), meter.usage(0).prompt_tokens
    return Timing(queue_ms=timing.queue_ms, load_ms=timing.load_ms, total_ms=timing.total_ms)
