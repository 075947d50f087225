"""`vinotap service`: listens at once, loads the models meanwhile, and serves until it is told to stop."""

import asyncio
import gc
import logging
import signal

import uvloop

from vinotap_service.cli import security, succession
from vinotap_service.config.schema import Settings
from vinotap_service.host.loader import Loader
from vinotap_service.host.service import Service, State
from vinotap_service.logs import set_up_traces
from vinotap_service.processes import children, ports
from vinotap_service.processes.helpers import Helpers
from vinotap_service.rpc.server import RpcServer

log = logging.getLogger(__name__)

_CHORES: list[asyncio.Task[None]] = []  # the event loop holds only weak references to tasks


def run_service(settings: Settings) -> int:
    network = settings.network
    if not succession.predecessor():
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
    drain, halt, grace = asyncio.Event(), asyncio.Event(), settings.operation.grace_period
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, halt.set)
    service = new_service(settings)
    server = RpcServer(service, {"grpc.so_reuseport": int(bool(succession.predecessor()))})
    ends = _serve(service, server, settings), succession.retirement(service, server, grace), drain.wait(), halt.wait()
    serving, retired, *signals = map(asyncio.create_task, ends)
    try:
        await asyncio.wait([serving, retired, *signals], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
        draining = asyncio.create_task(service.drain(0 if retired.done() else grace))
        await asyncio.wait([draining, signals[1]], return_when=asyncio.FIRST_COMPLETED)
        return 0
    finally:
        serving.cancel()
        await service.stop()
        await server.stop()


async def _serve(service: Service, server: RpcServer, settings: Settings) -> None:
    """Ends only if it cannot start."""
    network, tls = settings.network, security.server_tls(settings.security)
    address = ports.address(network.host, network.grpc_port)
    if old := succession.predecessor():
        await succession.load_like(old, service, settings)
    # Whatever can fail comes before the gateway's socket is taken from a predecessor.
    listener = network.health_port and ports.listen(network.host, network.health_port, "--health-port", bool(old))
    with succession.socket_to_bind(network.grpc_socket) as path:
        await server.start({address: tls, **({f"unix:{path}": None} if path else {})}, serving=bool(old))
    _CHORES.append(asyncio.create_task(_report_health(service, server, serving=bool(old))))
    if listener:
        from vinotap_service.rpc.health_port import serve_health  # most services need no HTTP server

        _CHORES.append(asyncio.create_task(serve_health(service, listener)))
    if old:
        succession.take_over_ports()
    else:
        await service.start()
    log.info("Ready: %s, with gRPC on %s", ", ".join(model.name for model in service.host.models), address)
    while True:
        children.pulse(succession.report(service))
        await asyncio.sleep(0.5)


async def _report_health(service: Service, server: RpcServer, serving: bool) -> None:
    while True:
        await service.host.changes.until(lambda: (service.state is State.READY) != serving)
        await server.set_serving(serving := not serving)
