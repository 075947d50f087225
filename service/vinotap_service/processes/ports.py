"""Listening addresses."""

import errno
import ipaddress
import os
import socket
from contextlib import ExitStack

from vinotap_service.errors import StartupError

LISTENER = "_VINOTAP_LISTENER"  # the descriptor of a socket that the supervisor listens on


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def dialable(host: str) -> str:
    """An address that reaches a local server which listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        if ":" not in host:
            return socket.create_server((host, port), backlog=2048)
        return socket.create_server((host, port), family=socket.AF_INET6, backlog=2048, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is already in use; stop what uses it, or choose another {flag}."
        else:
            message = f"Cannot listen on {address(host, port)}: {error.strerror}; check --host and {flag}."
        raise StartupError(message) from None


def inherited() -> socket.socket | None:
    descriptor = os.environ.pop(LISTENER, None)
    return socket.socket(fileno=int(descriptor)) if descriptor else None


def require_free(host: str, ports: dict[str, int | None]) -> None:
    """Checks ports, by flag, all at once, so that two flags with the same port are caught too."""
    with ExitStack() as held:
        for flag, port in ports.items():
            if port:
                held.enter_context(listen(host, port, flag))
