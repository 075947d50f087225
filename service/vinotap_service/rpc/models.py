"""ModelService."""

import math
import time
from dataclasses import asdict
from typing import Any

from vinotap.v1 import model_pb2 as pb
from vinotap.v1 import model_pb2_grpc, status_pb2
from vinotap_service.errors import Reason, RequestError
from vinotap_service.host.lifecycle import HostedModel
from vinotap_service.host.service import ModelRequest, Service, occupancy_of
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context
from vinotap_service.rpc.requests import given
from vinotap_service.tasks.model import Caller, ModelCard


class ModelServicer(model_pb2_grpc.ModelServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def ListHostedModels(
        self, request: pb.ListHostedModelsRequest, context: Context
    ) -> pb.ListHostedModelsResponse:
        async with handling("ListHostedModels", context, self._service):
            return pb.ListHostedModelsResponse(
                models=[describe(one, self._service) for one in self._service.host.models]
            )

    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
        async with handling("LoadModel", context, self._service) as caller:
            model = self._find(request.model, caller)
            keep_alive = given(request).get("keep_alive_seconds")
            wanted = ModelRequest(request.model, keep_alive, force_load=not model.starting)
            async with self._service.hold(model, None, wanted, caller):
                return pb.LoadModelResponse(model=describe(model, self._service))

    async def UnloadModel(self, request: pb.UnloadModelRequest, context: Context) -> pb.UnloadModelResponse:
        async with handling("UnloadModel", context, self._service) as caller:
            if (model := self._find(request.model, caller, exact=True)).starting:
                model.require_available()
            await model.unload()
            return pb.UnloadModelResponse(model=describe(model, self._service))

    def _find(self, name: str, caller: Caller, exact: bool = False) -> HostedModel:
        if not caller.operator:
            message = 'Loading and unloading by hand need a key that is marked "operator".'
            raise RequestError(Reason.PERMISSION_DENIED, message)
        model, _ = self._service.host.find(name, exact or caller.exact_model)
        caller.model = model.name
        return model


def write_card(card: ModelCard) -> status_pb2.Model:
    fields: dict[str, Any] = asdict(card) | {"task": card.task and f"TASK_{card.task.name}"}
    return status_pb2.Model(**fields)


def describe(model: HostedModel, service: Service) -> status_pb2.HostedModel:
    occupancy = occupancy_of(model)
    described = status_pb2.HostedModel(
        model=write_card(model.card),
        aliases=model.settings.aliases,
        state=status_pb2.ModelState.Value(f"MODEL_STATE_{model.state.name}"),
        detail=model.detail,
        pid=occupancy.pid,
        memory_bytes=occupancy.memory_bytes,
        load=status_pb2.Load(
            running=occupancy.running,
            waiting=occupancy.waiting,
            max_requests=service.limits.max_requests,
            kv_blocks_used=occupancy.blocks_used,
            kv_blocks_total=occupancy.blocks_total,
        ),
    )
    if model.served and model.idle_left < math.inf:
        described.expires_at.FromMilliseconds(int(1000 * (time.time() + model.idle_left)))
    return described
