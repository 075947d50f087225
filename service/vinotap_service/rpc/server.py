"""The gRPC server, with health and reflection."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from vinotap.v1 import (
    conversation_pb2_grpc,
    embedding_pb2_grpc,
    generation_pb2_grpc,
    model_pb2_grpc,
    response_pb2_grpc,
    status_pb2_grpc,
    transcription_pb2_grpc,
)
from vinotap_service.host.service import Service
from vinotap_service.resources import MIB
from vinotap_service.rpc.conversations import ConversationServicer
from vinotap_service.rpc.embeddings import EmbeddingServicer
from vinotap_service.rpc.generation import GenerationServicer
from vinotap_service.rpc.guard import Guard
from vinotap_service.rpc.models import ModelServicer
from vinotap_service.rpc.reflection import add_reflection
from vinotap_service.rpc.responses import ResponseServicer
from vinotap_service.rpc.status import StatusServicer
from vinotap_service.rpc.transcription import TranscriptionServicer

SERVICERS: dict[str, tuple[Callable[[Service], Any], Callable[..., None]]] = {
    "Generation": (GenerationServicer, generation_pb2_grpc.add_GenerationServiceServicer_to_server),
    "Conversation": (ConversationServicer, conversation_pb2_grpc.add_ConversationServiceServicer_to_server),
    "Response": (ResponseServicer, response_pb2_grpc.add_ResponseServiceServicer_to_server),
    "Embedding": (EmbeddingServicer, embedding_pb2_grpc.add_EmbeddingServiceServicer_to_server),
    "Transcription": (TranscriptionServicer, transcription_pb2_grpc.add_TranscriptionServiceServicer_to_server),
    "Status": (StatusServicer, status_pb2_grpc.add_StatusServiceServicer_to_server),
    "Model": (ModelServicer, model_pb2_grpc.add_ModelServiceServicer_to_server),
}
_NAMES = [f"vinotap.v1.{name}Service" for name in SERVICERS]


class RpcServer:
    def __init__(self, service: Service) -> None:
        options = {
            "grpc.so_reuseport": 0,  # else a second server shares the port in silence
            "grpc.max_receive_message_length": service.limits.max_request_mb * MIB,
            # A long prompt is silent, and a client that pings meanwhile must not be dropped.
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
            "grpc.keepalive_permit_without_calls": 1,
            # Notices a caller whose machine has vanished.
            "grpc.keepalive_time_ms": 60_000,
        }
        # No maximum_concurrent_rpcs: it would refuse health checks too.
        self._server = grpc.aio.server(options=list(options.items()), interceptors=[Guard(service)])
        self._health = health.aio.HealthServicer()
        for servicer, add in SERVICERS.values():
            add(servicer(service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        add_reflection([*_NAMES, health.SERVICE_NAME], self._server)

    async def start(self, addresses: dict[str, grpc.ServerCredentials | None]) -> None:
        await self.set_serving(False)  # the health servicer starts as SERVING
        for name in _NAMES[1:]:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        for address, tls in addresses.items():
            if tls:
                self._server.add_secure_port(address, tls)
            else:
                self._server.add_insecure_port(address)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", _NAMES[0]):
            await self._health.set(name, status)

    async def stop(self) -> None:
        await self._server.stop(grace=1)  # time for the last errors to reach their callers
