"""The gRPC server, with health and reflection."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc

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
from vinotap_service.processes.open_files import connections_that_fit
from vinotap_service.resources import MIB
from vinotap_service.rpc import health
from vinotap_service.rpc.conversations import ConversationServicer
from vinotap_service.rpc.embeddings import EmbeddingServicer
from vinotap_service.rpc.generation import GenerationServicer
from vinotap_service.rpc.guard import Guard
from vinotap_service.rpc.models import ModelServicer
from vinotap_service.rpc.pause import Pause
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
_IDLE_TIMEOUTS = 30  # a connection with no call is closed after this many times --header-timeout
_SPARE_STREAMS = 64  # so that a call past the limit is refused, where its client would otherwise queue it in silence
_INT32_MAX = 2**31 - 1


def _milliseconds(seconds: float) -> int:
    return max(round(min(1000 * seconds, _INT32_MAX - 1)), 1)


class RpcServer:
    def __init__(self, service: Service, overrides: Mapping[str, int] | None = None) -> None:
        limits = service.limits
        connections = connections_that_fit(limits.max_connections, ports=2)  # with the health port
        most_calls = 2 * (connections + limits.max_requests)  # a gateway makes all of its calls on one connection
        options = {
            "grpc.so_reuseport": 0,  # else a second server shares the port in silence
            "grpc.max_receive_message_length": limits.max_request_mb * MIB,
            "grpc.max_allowed_incoming_connections": connections,
            "grpc.server_handshake_timeout_ms": _milliseconds(limits.header_timeout),
            "grpc.max_connection_idle_ms": _milliseconds(_IDLE_TIMEOUTS * limits.header_timeout),
            "grpc.max_concurrent_streams": min(most_calls + _SPARE_STREAMS, _INT32_MAX),
            "grpc.absolute_max_metadata_size": 16 * 1024,
            # Else gRPC takes in megabytes of each request that is not being read, and not 64 KiB.
            "grpc.http2.bdp_probe": 0,
            # A long prompt is silent, and a client that pings meanwhile must not be dropped.
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
            "grpc.keepalive_permit_without_calls": 1,
            # Notices a caller whose machine has vanished.
            "grpc.keepalive_time_ms": 60_000,
            **(overrides or {}),
        }
        # No maximum_concurrent_rpcs: it would refuse health checks too.
        self.pause = Pause()
        interceptors = [self.pause, Guard(service, most_calls)]
        self._server = grpc.aio.server(options=list(options.items()), interceptors=interceptors)
        self._health = health.Health(_NAMES[:1], _NAMES[1:], limits.header_timeout)
        for servicer, add in SERVICERS.values():
            add(servicer(service), self._server)
        self._health.add_to(self._server)
        add_reflection([*_NAMES, health.NAME], self._server)

    async def start(self, addresses: dict[str, grpc.ServerCredentials | None], serving: bool = False) -> None:
        await self.set_serving(serving)
        for address, tls in addresses.items():
            if tls:
                self._server.add_secure_port(address, tls)
            else:
                self._server.add_insecure_port(address)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        self._health.set_serving(serving)

    async def stop(self, grace: float = 1) -> None:
        """Sends GOAWAY. The default `grace` is time for the last errors to reach their callers."""
        await self._server.stop(grace)
