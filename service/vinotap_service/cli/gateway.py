"""`vinotap gateway`."""

import asyncio
import logging
import signal
import socket
import time
from dataclasses import fields
from types import FrameType

import uvicorn

from vinotap_gateway.app import create_app
from vinotap_gateway.options import GatewayOptions
from vinotap_service.cli import security
from vinotap_service.config.schema import Settings
from vinotap_service.logs import set_up_traces
from vinotap_service.processes import children, ports
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_LARGEST_SOCKET_MESSAGE = 4 * MIB
_QUIET_SECONDS, _POLL_SECONDS = 0.5, 0.05


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, grace: float) -> None:
        super().__init__(config)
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
        for server in self.servers:
            server.close()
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
    config = uvicorn.Config(
        create_app(gateway_options(settings), security.read_keys(settings, port), security.client_tls(tls)),
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # outlasts the pools of clients, which would otherwise race with its closing
        timeout_graceful_shutdown=3,  # after the grace period
        ws_max_size=min(_LARGEST_SOCKET_MESSAGE, settings.limits.max_request_mb * MIB),
        ssl_certfile=tls.tls_cert,
        ssl_keyfile=tls.tls_key,
    )
    server = _Server(config, settings.operation.grace_period)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again once it has stopped
    url = f"{'https' if tls.tls_cert else 'http'}://{ports.address(host, port)}"
    log.info("The gateway is at %s, and its OpenAI API at %s/v1", url, url)
    server.run([listener])
    send_last_spans()
    return 0
