"""Listening addresses."""

import ctypes
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import psutil

from vinotap_service.errors import StartupError

LISTENER = "_VINOTAP_LISTENER"  # the descriptor of a socket that the supervisor listens on
SOCKETS = "_VINOTAP_SOCKETS"  # JSON: by a replica's address, the Unix socket through which its gateway reaches it
_SO_ATTACH_REUSEPORT_CBPF = 51
# A BPF program, `ret #1`: of the sockets that share a port, the second gets each connection. A lone one gets them too.
_PICK_THE_SECOND = struct.pack("HBBI", 0x06, 0, 0, 1)
_UNUSED_LOOPBACK = "127.255.255.254"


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


def listen(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=2048, reuse_port=shared, dualstack_ipv6=host == "::"
        )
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


def share() -> None:
    """Lets another process of this user bind all the ports that this one listens on, if it asks for SO_REUSEPORT."""
    for listener in _listeners():
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


def take_over() -> None:
    """After binding shared ports, draws all new connections. Those queued for the other process would die with it."""
    program = ctypes.create_string_buffer(_PICK_THE_SECOND)
    for listener in _listeners():
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program))
        )


def stop_sharing() -> None:
    """No further process can bind this one's ports."""
    for listener in _listeners():
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
        # Linux remembers the last address at which a port was shared, and lets others bind there without a check.
        with socket.socket() as last, suppress(OSError):
            last.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            last.bind((_UNUSED_LOOPBACK, listener.getsockname()[1]))


def _listeners() -> Iterator[socket.socket]:
    """This process's listening TCP sockets. gRPC does not hand out its own."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN:
            with socket.socket(fileno=os.dup(found.fd)) as listener:
                yield listener
