"""`vinotap service`: listens at once, loads the model meanwhile, and serves until it is told to stop."""

import asyncio
import logging
import signal
from typing import TYPE_CHECKING

import uvloop

from vinotap_service.cli import security
from vinotap_service.cli.settings import Settings, flag_name
from vinotap_service.conversations.store import StoreOptions
from vinotap_service.errors import RequestError, StartupError
from vinotap_service.limits import Limits
from vinotap_service.logs import set_up_traces
from vinotap_service.processes import children, ports
from vinotap_service.rpc.health_port import serve_health
from vinotap_service.rpc.server import RpcServer
from vinotap_service.serving.entropy import EntropyOptions
from vinotap_service.serving.options import SamplingOptions
from vinotap_service.serving.service import Service

if TYPE_CHECKING:
    from vinotap_service.serving.model import ServedModel

log = logging.getLogger(__name__)


def run_service(settings: Settings) -> int:
    ports.require_free(settings.host, {"--grpc-port": settings.grpc_port, "--health-port": settings.health_port})
    send_last_spans = set_up_traces(settings.otlp_endpoint, "service")
    try:
        # Not asyncio.run, whose clean-up waits for worker threads that may be busy converting a model.
        return uvloop.new_event_loop().run_until_complete(_run(settings))
    finally:
        send_last_spans()


def new_service(settings: Settings) -> Service:
    """Call it on the event loop."""
    try:
        settings.part(SamplingOptions).check()
        settings.part(EntropyOptions, "entropy_").check()
    except RequestError as error:
        field = error.field or ""
        name = "entropy_" * ("." in field) + field.rpartition(".")[2]
        raise StartupError(str(error).replace(field, flag_name(name), 1)) from None
    keys = security.read_keys(settings, settings.grpc_port)
    return Service(settings.model_name or settings.model, settings.part(Limits), settings.part(StoreOptions), keys)


async def load_into(service: Service, settings: Settings) -> None:
    service.serve(await asyncio.to_thread(_load, settings, service))


async def _run(settings: Settings) -> int:
    drain, halt = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, halt.set)
    service = new_service(settings)
    server = RpcServer(service)
    local = {f"unix:{settings.grpc_socket}": None} if settings.grpc_socket else {}
    await server.start({ports.address(settings.host, settings.grpc_port): security.server_tls(settings), **local})
    if settings.health_port:
        await serve_health(service, ports.listen(settings.host, settings.health_port, "--health-port"))
    loaded = asyncio.Event()
    pulses = asyncio.create_task(_show_life(loaded))
    serving, *signals = map(asyncio.create_task, (_serve(settings, service, server, loaded), drain.wait(), halt.wait()))
    try:
        await asyncio.wait([serving, *signals], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
            return 1
        serving.cancel()
        draining = asyncio.create_task(service.drain(settings.grace_period))
        await server.set_serving(False)
        await asyncio.wait([draining, signals[1]], return_when=asyncio.FIRST_COMPLETED)
        return 0
    finally:
        await server.set_serving(False)
        await service.stop()
        await server.stop()
        pulses.cancel()


async def _show_life(loaded: asyncio.Event) -> None:
    await loaded.wait()
    while True:
        children.pulse()
        await asyncio.sleep(0.5)


async def _serve(settings: Settings, service: Service, server: RpcServer, loaded: asyncio.Event) -> None:
    """Returns only if the engine dies."""
    await load_into(service, settings)
    await server.set_serving(True)
    loaded.set()
    card, address = service.model.card, ports.address(settings.host, settings.grpc_port)
    facts = f"{card.weights} on {card.device}, a context of {card.context_length} tokens"
    log.info("Ready: %s (%s), with gRPC on %s", card.id, facts, address)
    log.critical("The engine has failed", exc_info=await service.tend())


def _load(settings: Settings, service: Service) -> "ServedModel":
    from vinotap_service.cli.loading import load_served_model
    from vinotap_service.models.loading import present_devices

    def report(activity: str) -> None:
        service.activity = activity
        log.info("%s", activity)

    service.devices = present_devices()
    return load_served_model(settings, report)
