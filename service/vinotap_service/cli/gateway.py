"""`vinotap gateway`."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
import time
from dataclasses import fields, replace
from types import FrameType
from typing import Any

from starlette.types import ASGIApp

from vinotap_gateway.app import create_app
from vinotap_gateway.options import GatewayOptions
from vinotap_gateway.server.connections import PortLimits
from vinotap_gateway.server.listening import BoundedServer
from vinotap_service.cli import security
from vinotap_service.config.schema import Settings
from vinotap_service.logs import set_up_traces
from vinotap_service.processes import children, ports
from vinotap_service.processes.open_files import connections_that_fit
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_LARGEST_SOCKET_MESSAGE = 4 * MIB
_QUIET_SECONDS, _POLL_SECONDS = 0.5, 0.05
_SWITCH_SECONDS = 0.0005  # after each system call, the event loop waits this long for a thread that has the GIL


class _Server(BoundedServer):
    def __init__(self, app: ASGIApp, limits: PortLimits, grace: float, **options: Any) -> None:
        super().__init__(app, limits, **options)
        self._grace = grace

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            children.pulse()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._grace = 0
        super().handle_exit(signal.SIGTERM, frame)  # to uvicorn, a second SIGINT means skipping the clean-up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would close each connection as its reply ends, which is just when its caller uses it again."""
        self.stop_listening()
        state = self.server_state
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        began = busy_at = time.monotonic()
        while state.connections and time.monotonic() < min(began + self._grace, busy_at + _QUIET_SECONDS):
            await asyncio.sleep(_POLL_SECONDS)
            cycles = (getattr(connection, "cycle", None) for connection in state.connections)  # a WebSocket has none
            if any(cycle and not cycle.response_complete for cycle in cycles):
                busy_at = time.monotonic()
        await super().shutdown(sockets)


def gateway_options(settings: Settings) -> GatewayOptions:
    values = vars(settings.network) | vars(settings.security) | vars(settings.limits)
    values |= {} if ports.is_loopback(settings.network.host) else {"allow_host": ("*",)}
    return GatewayOptions(**{one.name: values[one.name] for one in fields(GatewayOptions)})


def run_gateway(settings: Settings) -> int:
    host, port, tls = settings.network.host, settings.network.http_port, settings.security
    listener = ports.inherited() or ports.listen(host, port, "--http-port")
    security.server_tls(tls)  # for its errors
    send_last_spans = set_up_traces(settings.operation.otlp_endpoint, "gateway")
    limits, most = settings.limits, connections_that_fit(settings.limits.max_connections, ports=1)
    options = replace(gateway_options(settings), max_connections=most)
    sockets = json.loads(os.environ.get(ports.SOCKETS, "{}"))
    server = _Server(
        create_app(options, security.read_keys(settings, port), security.client_tls(tls), sockets),
        PortLimits(most, limits.header_timeout, limits.progress_timeout),
        settings.operation.grace_period,
        timeout_graceful_shutdown=3,  # after the grace period
        ws_max_size=min(_LARGEST_SOCKET_MESSAGE, limits.max_request_mb * MIB),
        ssl_certfile=tls.tls_cert,
        ssl_keyfile=tls.tls_key,
    )
    gc.freeze()  # a collection stops every stream, and need not visit all that was imported
    sys.setswitchinterval(_SWITCH_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again once it has stopped
    url = f"{'https' if tls.tls_cert else 'http'}://{ports.address(host, port)}"
    log.info("The gateway is at %s, and its OpenAI API at %s/v1", url, url)
    server.run([listener])
    send_last_spans()
    return 0
