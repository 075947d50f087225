"""The service as a Ray Serve application. deploy/ray.yaml shows its use."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from google.protobuf.empty_pb2 import Empty
from ray import serve

from vinotap_service.cli.service import load_into, new_service
from vinotap_service.cli.settings import FLAGS, Settings, read_settings
from vinotap_service.errors import RequestError, StartupError
from vinotap_service.isolation import forbid_torch
from vinotap_service.logs import set_up_logs, set_up_traces
from vinotap_service.rpc.calls import tenant_in
from vinotap_service.rpc.conversations import ConversationServicer
from vinotap_service.rpc.errors import abort
from vinotap_service.rpc.generation import GenerationServicer
from vinotap_service.rpc.status import StatusServicer


class _AbortedError(Exception):
    pass


class _Context:
    """What the servicers need of a gRPC context. With Ray's, raising drops the status, so it is set and kept."""

    def __init__(self, rays: Any) -> None:
        self.written: asyncio.Queue[Any] = asyncio.Queue(1)
        self.write = self.written.put
        self.invocation_metadata = rays.invocation_metadata
        self._rays = rays

    async def abort(self, code: Any, message: str, trailers: Any) -> None:
        self._rays.set_code(code)
        self._rays.set_details(message)
        self._rays.set_trailing_metadata(list(trailers))
        raise _AbortedError

    def time_remaining(self) -> None:
        return None

    def done(self) -> bool:
        return False


def _unary(name: str) -> Callable[..., Any]:
    async def method(self: "Replica", request: Any, grpc_context: Any) -> Any:
        return await self.call(name, request, _Context(grpc_context)) or Empty()

    return method


def _streaming(name: str) -> Callable[..., Any]:
    async def method(self: "Replica", request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        context = _Context(grpc_context)

        async def produce() -> None:
            await self.call(name, request, context)
            await context.write(None)

        producing = asyncio.create_task(produce())
        try:
            while (response := await context.written.get()) is not None:
                yield response
        finally:
            producing.cancel()

    return method


class Replica:
    Generate, Autocomplete = map(_streaming, ("Generate", "Autocomplete"))
    GenerateUnary, Tokenize, Detokenize = map(_unary, ("GenerateUnary", "Tokenize", "Detokenize"))
    GetConversation, ListConversations = map(_unary, ("GetConversation", "ListConversations"))
    DeleteConversation, GetStatus, ListModels = map(_unary, ("DeleteConversation", "GetStatus", "ListModels"))
    GetMetrics, GetStats, GetTelemetry = map(_unary, ("GetMetrics", "GetStats", "GetTelemetry"))

    async def __init__(self, flags: dict[str, str]) -> None:  # type: ignore[misc]  # Ray awaits it
        settings = _settings(flags)
        forbid_torch()
        set_up_logs(settings.log_level, settings.log_format, "service")
        set_up_traces(settings.otlp_endpoint, "service")
        self._service = service = new_service(settings)
        self._servicers = GenerationServicer(service), ConversationServicer(service), StatusServicer(service)
        await load_into(service, settings)
        self._tending = asyncio.create_task(service.tend())

    async def check_health(self) -> None:
        if self._tending.done():
            raise self._tending.result()

    async def call(self, name: str, request: Any, context: Any) -> Any:
        """Ray has no place for an interceptor, so the key is checked here."""
        with suppress(_AbortedError):
            try:
                tenant_in(context.invocation_metadata(), self._service.keys)
            except RequestError as error:
                await abort(context, error, self._service.metrics)
            return await next(getattr(one, name) for one in self._servicers if hasattr(one, name))(request, context)


def _settings(flags: dict[str, str]) -> Settings:
    if unknown := [name for name in flags if name not in FLAGS or "service" not in FLAGS[name].commands]:
        raise StartupError(f"The service has no setting {unknown[0]}.")
    if not (settings := read_settings("service", flags, os.environ)).store:
        raise StartupError("Replicas on Ray must share their conversations; set `store` to a Redis or Valkey URL.")
    return settings


def app(arguments: dict[str, Any]) -> Any:
    """`arguments` are the flags of `vinotap service`, without their dashes."""
    flags = {
        name.replace("-", "_"): ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in arguments.items()
    }
    settings = _settings(flags)
    threads = settings.threads or 1
    # Above the service's own limit, so that it refuses the excess at once and Ray does not queue it.
    deployment = serve.deployment(
        name="vinotap",
        max_ongoing_requests=4 * settings.max_requests,
        graceful_shutdown_timeout_s=settings.grace_period,
        ray_actor_options={"num_cpus": threads},
    )
    return deployment(Replica).bind({**flags, "threads": str(threads)})
