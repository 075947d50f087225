"""StatusService."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import asdict

from vinotap import __version__
from vinotap.v1 import generation_pb2, status_pb2_grpc
from vinotap.v1 import status_pb2 as pb
from vinotap_service.errors import RequestError
from vinotap_service.host.service import Service
from vinotap_service.models.tasks import Task
from vinotap_service.models.variants import variant_of
from vinotap_service.resources import resident_bytes
from vinotap_service.rpc.calls import handling, identify
from vinotap_service.rpc.errors import Context
from vinotap_service.rpc.models import describe, write_card
from vinotap_service.tasks.model import ServedModel, with_suffixes

_STORE_PATIENCE_SECONDS = 1.5  # a gateway leaves out a replica that takes 3 s to answer


class StatusServicer(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        service = self._service
        models = [describe(model, service) for model in service.host.models]
        totals = ("running", "waiting", "kv_blocks_used", "kv_blocks_total")
        load = {name: sum(getattr(model.load, name) for model in models) for name in totals}
        return pb.GetStatusResponse(
            state=pb.State.Value(f"STATE_{service.state.name}"),
            detail=service.detail,
            model=models[0].model,
            models=models,
            devices=service.loader.devices,
            load=pb.Load(**load, max_requests=service.limits.max_requests),
            memory_bytes=resident_bytes(),
            uptime_seconds=time.monotonic() - service.started_at,
            pid=os.getpid(),
            version=__version__,
            tenant=identify(context.invocation_metadata(), service.keys).tenant,
        )

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with handling("ListModels", context, self._service):
            self._service.require_started()
            cards = [card for model in self._service.host.models for card in with_suffixes(model.card, model.settings)]
            return pb.ListModelsResponse(models=map(write_card, cards))

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Context) -> pb.GetMetricsResponse:
        response = pb.GetMetricsResponse()
        caller = identify(context.invocation_metadata(), self._service.keys)
        for metric in self._service.metrics.seen_by(caller.tenant, caller.operator).collect():
            samples = [pb.MetricSample(name=one.name, labels=one.labels, value=one.value) for one in metric.samples]
            response.families.add(name=metric.name, help=metric.documentation, type=metric.type, samples=samples)
        return response

    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        response = pb.GetStatsResponse(
            recent=[generation_pb2.Timing(**asdict(one)) for one in self._service.metrics.recent]
        )
        for model, replies in self._service.metrics.replies.items():
            for reply in replies:
                age, timing = time.monotonic() - reply.ended_at, generation_pb2.Timing(**asdict(reply.timing))
                response.replies.add(model=model, age_seconds=age, timing=timing, cached_share=reply.cached_share)
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(_STORE_PATIENCE_SECONDS):
                response.conversations.CopyFrom(pb.StoreTotals(**asdict(await self._service.store.sweep())))
        return response

    async def GetTelemetry(self, request: pb.GetTelemetryRequest, context: Context) -> pb.GetTelemetryResponse:
        async with handling("GetTelemetry", context, self._service) as caller:
            self._service.require_started()
            hosted, _ = self._service.host.find(request.model, caller.exact_model, Task.GENERATE)
            reading = self._service.reading
            response = pb.GetTelemetryResponse(sensors=pb.Sensors(**asdict(reading), pressure=reading.pressure))
            if isinstance(model := hosted.served, ServedModel):
                state = {
                    name: getattr(model.controller, name)
                    for name in ("recommended_rank", "error", "integral", "output")
                }
                response.controller.CopyFrom(pb.Controller(**state, queue_delay_ms=1000 * model.engine.queue_delay))
                response.picture_ms_per_token = 1000 * model.engine.costs.picture(1)
                for rank in model.ranks:
                    step, prompt = model.engine.costs.summary(variant_of(rank))
                    built = model.rank_figures.get(rank, {})
                    response.ranks.add(rank=rank, step_ms=1000 * step, prompt_ms_per_token=1000 * prompt, **built)
            return response
