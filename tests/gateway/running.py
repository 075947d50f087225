"""A real gateway in a thread, in front of stand-in services."""

import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx

from tests.client.standins import StandIns
from tests.support.servers import wait_for
from vinotap_gateway.app import create_app
from vinotap_gateway.options import GatewayOptions
from vinotap_gateway.server.connections import PortLimits
from vinotap_gateway.server.listening import BoundedServer

OPTIONS = {
    "cors_origin": (),
    "keep_alive": 15,
    "max_connections": 1024,
    "max_request_mb": 8,
    "max_reply_mb": 64,
    "max_text_mb": 1,
    "max_buffered_mb": 64,
    "max_json_depth": 16,
    "progress_timeout": 60,
    "max_messages": 3,
    "max_images": 2,
    "max_tools": 1,
    "max_stop_strings": 2,
    "max_inputs": 4,
    "max_values": 10_000,
    "allow_host": (),
    "no_ui": False,
}


class Keys:
    """Each key is its own tenant, and the key "root" is an operator's."""

    def __init__(self, keys):
        self._keys = keys

    def tenant_of(self, authorization):
        key = authorization.removeprefix("Bearer ")
        return "" if not self._keys else key if key in self._keys else None

    def is_operator(self, authorization):
        return not self._keys or authorization == "Bearer root"

    def any_key(self):
        return next(iter(self._keys), None)


@contextmanager
def _gateway(services, keys, header_timeout=10, tls=None, **changes):
    options = GatewayOptions(**{"target": tuple(one.target for one in services), **OPTIONS, **changes})
    limits = PortLimits(options.max_connections, header_timeout, options.progress_timeout)
    server = BoundedServer(create_app(options, Keys(keys)), limits, timeout_graceful_shutdown=1, **tls or {})
    listener = socket.create_server(("127.0.0.1", 0))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        wait_for(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:  # the limit only catches a hang
            yield http
    finally:
        server.should_exit = True
        thread.join()


class Rig(ExitStack):
    """`serve` starts a stand-in service, and `gateway` gives an HTTP client of a gateway in front of all of them."""

    def __init__(self):
        super().__init__()
        self.serve = self.enter_context(StandIns())

    def gateway(self, keys=(), **changes):
        return self.enter_context(_gateway(self.serve, keys, **changes))
