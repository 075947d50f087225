"""`vinotap service`: listens at once, loads the models meanwhile, and serves until it is told to stop."""

import asyncio
import gc
import logging
import signal

import uvloop

from vinotap_service.cli import security
from vinotap_service.config.schema import Settings
from vinotap_service.host.loader import Loader
from vinotap_service.host.service import Service, State
from vinotap_service.logs import set_up_traces
from vinotap_service.processes import children, ports
from vinotap_service.processes.helpers import Helpers
from vinotap_service.rpc.server import RpcServer

log = logging.getLogger(__name__)


def run_service(settings: Settings) -> int:
    network = settings.network
    ports.require_free(network.host, {"--grpc-port": network.grpc_port, "--health-port": network.health_port})
    send_last_spans = set_up_traces(settings.operation.otlp_endpoint, "service")
    gc.freeze()  # a collection stops every stream, and need not visit all that was imported
    try:
        # Not asyncio.run, whose clean-up waits for every thread.
        return uvloop.new_event_loop().run_until_complete(_run(settings))
    finally:
        send_last_spans()


def new_service(settings: Settings) -> Service:
    loader = Loader(settings, Helpers.in_processes(settings.limits.prepare_timeout))
    return Service(settings, security.read_keys(settings, settings.network.grpc_port), loader)


async def _run(settings: Settings) -> int:
    network, drain, halt = settings.network, asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, halt.set)
    service, address = new_service(settings), ports.address(network.host, network.grpc_port)
    server, local = RpcServer(service), {f"unix:{network.grpc_socket}": None} if network.grpc_socket else {}
    await server.start({address: security.server_tls(settings.security), **local})
    chores = [asyncio.create_task(_report_health(service, server))]
    if network.health_port:
        from vinotap_service.rpc.health_port import serve_health  # most services need no HTTP server

        listener = ports.listen(network.host, network.health_port, "--health-port")
        chores.append(asyncio.create_task(serve_health(service, listener)))
    serving, *signals = map(asyncio.create_task, (_serve(service, address), drain.wait(), halt.wait()))
    try:
        await asyncio.wait([serving, *signals], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
        draining = asyncio.create_task(service.drain(settings.operation.grace_period))
        await asyncio.wait([draining, signals[1]], return_when=asyncio.FIRST_COMPLETED)
        return 0
    finally:
        serving.cancel()
        await service.stop()
        await server.stop()


async def _serve(service: Service, address: str) -> None:
    """Ends only if the default model cannot be loaded at start."""
    await service.start()
    log.info("Ready: %s, with gRPC on %s", ", ".join(model.name for model in service.host.models), address)
    while True:
        children.pulse()
        await asyncio.sleep(0.5)


async def _report_health(service: Service, server: RpcServer) -> None:
    serving = False
    while True:
        await service.host.changes.until(lambda: (service.state is State.READY) != serving)
        await server.set_serving(serving := not serving)
