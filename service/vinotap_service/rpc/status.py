"""StatusService."""

import os
import time
from contextlib import suppress
from dataclasses import asdict

from vinotap import __version__
from vinotap.v1 import generation_pb2, status_pb2_grpc
from vinotap.v1 import status_pb2 as pb
from vinotap_service.errors import RequestError
from vinotap_service.models.variants import variant_of
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context
from vinotap_service.serving.metrics import resident_bytes
from vinotap_service.serving.service import Service, State


class StatusServicer(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        service, occupancy = self._service, self._service.occupancy()
        return pb.GetStatusResponse(
            state=pb.State.Value(f"STATE_{service.state.name}"),
            detail=service.activity,
            model=pb.Model(**asdict(service.model.card))
            if service.state is State.READY
            else pb.Model(id=service.model_name),
            devices=service.devices,
            load=pb.Load(
                running=occupancy.running,
                waiting=occupancy.waiting,
                max_requests=service.limits.max_requests,
                kv_blocks_used=occupancy.blocks_used,
                kv_blocks_total=occupancy.blocks_total,
            ),
            memory_bytes=resident_bytes(),
            uptime_seconds=time.monotonic() - service.started_at,
            pid=os.getpid(),
            version=__version__,
        )

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with handling("ListModels", context, self._service):
            return pb.ListModelsResponse(models=[pb.Model(**asdict(card)) for card in self._service.model.cards()])

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Context) -> pb.GetMetricsResponse:
        response = pb.GetMetricsResponse()
        for metric in self._service.metrics.registry.collect():
            samples = [pb.MetricSample(name=one.name, labels=one.labels, value=one.value) for one in metric.samples]
            response.families.add(name=metric.name, help=metric.documentation, type=metric.type, samples=samples)
        return response

    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        response = pb.GetStatsResponse(
            recent=[generation_pb2.Timing(**asdict(one)) for one in self._service.metrics.recent]
        )
        with suppress(RequestError):
            response.conversations.CopyFrom(pb.StoreTotals(**asdict(await self._service.store.sweep())))
        return response

    async def GetTelemetry(self, request: pb.GetTelemetryRequest, context: Context) -> pb.GetTelemetryResponse:
        async with handling("GetTelemetry", context, self._service):
            model, governor = self._service.model, self._service.governor
            controller = {
                name: getattr(governor.controller, name) for name in ("recommended_rank", "error", "integral", "output")
            }
            response = pb.GetTelemetryResponse(
                sensors=pb.Sensors(**asdict(governor.reading), pressure=governor.reading.pressure),
                controller=pb.Controller(**controller, queue_delay_ms=1000 * self._service.queue_delay),
                picture_ms_per_token=1000 * model.costs.picture(1),
            )
            for rank in model.ranks:
                step, prompt = model.costs.summary(variant_of(rank))
                built = asdict(model.rank_figures[rank]) if model.rank_figures else {}
                response.ranks.add(rank=rank, step_ms=1000 * step, prompt_ms_per_token=1000 * prompt, **built)
            return response
