"""The service as a Ray Serve application. deploy/ray.yaml shows its use."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.empty_pb2 import Empty
from ray import serve

from vinotap_service import resources
from vinotap_service.cli.service import new_service
from vinotap_service.config.schema import Settings
from vinotap_service.config.sources import read_arguments
from vinotap_service.errors import RequestError, StartupError
from vinotap_service.logs import set_up_logs, set_up_traces
from vinotap_service.rpc.calls import identify, refuse
from vinotap_service.rpc.server import SERVICERS
from vinotap_service.tasks.model import Caller


class _Context:
    """What the servicers need of a gRPC context, and Ray's lacks."""

    def __init__(self, rays: Any) -> None:
        self.written: asyncio.Queue[Any] = asyncio.Queue(1)
        self.write = self.written.put
        self._rays = rays

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rays, name)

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
    async def __init__(self, arguments: dict[str, Any], cores: int) -> None:  # type: ignore[misc]  # Ray awaits it
        settings = _settings(arguments)
        os.environ[resources.CORE_SHARE] = str(cores)
        set_up_logs(settings.operation.log_level, settings.operation.log_format, "service")
        set_up_traces(settings.operation.otlp_endpoint, "service")
        self._service = new_service(settings)
        self._servicers = [servicer(self._service) for servicer, _ in SERVICERS.values()]
        await self._service.start()

    async def call(self, name: str, request: Any, context: Any) -> Any:
        """Ray has no place for an interceptor, so the key is checked here."""
        try:
            identify(context.invocation_metadata(), self._service.keys)
        except RequestError as error:
            refuse(context, error, self._service, Caller())
            return None
        return await next(getattr(one, name) for one in self._servicers if hasattr(one, name))(request, context)


for _name in SERVICERS:
    for _method in descriptor_pool.Default().FindServiceByName(f"vinotap.v1.{_name}Service").methods:
        setattr(Replica, _method.name, (_streaming if _method.server_streaming else _unary)(_method.name))


def _settings(arguments: dict[str, Any]) -> Settings:
    if not (settings := read_arguments(arguments)).conversations.store:
        raise StartupError("Replicas on Ray must share their conversations; set `store` to a Redis or Valkey URL.")
    return settings


def app(arguments: dict[str, Any]) -> Any:
    """`arguments` are the keys of a config file: the flags of `vinotap service` without their dashes, and `models`."""
    settings = _settings(arguments)
    cores = max(model.options.threads or 1 for model in settings.models)  # the models take turns on them
    # Above the service's own limit, so that it refuses the excess at once and Ray does not queue it.
    deployment = serve.deployment(
        name="vinotap",
        max_ongoing_requests=4 * settings.limits.max_requests,
        graceful_shutdown_timeout_s=settings.operation.grace_period,
        ray_actor_options={"num_cpus": cores},
    )
    return deployment(Replica).bind(arguments, cores)
