"""Chooses a replica for each call, and another if that one fails before it has said anything."""

import hashlib
import ipaddress
import math
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import grpc

from vinotap.errors import VinotapError, translate
from vinotap.v1 import conversation_pb2_grpc, generation_pb2_grpc, status_pb2_grpc

_STUBS = (
    generation_pb2_grpc.GenerationServiceStub,
    conversation_pb2_grpc.ConversationServiceStub,
    status_pb2_grpc.StatusServiceStub,
)
_LOAD_BOUND = 1.5  # of the mean
_SHUN_SECONDS = 2
_RESOLVE_SECONDS = 5
_REMEMBERED_KEYS = 65_536
# A lone address may be a proxy, which needs a moment to notice that one of its replicas is gone.
_LONE_RETRY_DELAYS = (0.3, 0.7)


class Replica:
    def __init__(self, address: str, channel: Any) -> None:
        self.address = address
        self.channel = channel
        self.methods: dict[str, Any] = {name: call for stub in _STUBS for name, call in vars(stub(channel)).items()}
        self.methods["Check"] = channel.unary_unary("/grpc.health.v1.Health/Check")
        self.load = 0  # this client's calls
        self.shunned_until = self.chosen_at = 0.0


class Pool:
    """Safe to share between threads. `connect` is given an address and, if a name led to it, that name."""

    def __init__(self, targets: Sequence[str], connect: Callable[[str, str | None], Any]) -> None:
        self.known: dict[str, Replica] = {}  # also those that have left a name, and may still be streaming
        self._found: dict[str, list[str]] = {target: [target] for target in targets}
        self._names = list(filter(_is_name, targets))
        self._connect = connect
        self._resolved_at = -math.inf
        self._homes: OrderedDict[str, Replica] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def is_stale(self) -> bool:
        return bool(self._names) and time.monotonic() > self._resolved_at + _RESOLVE_SECONDS

    def resolve(self) -> None:
        """Blocks. A name that does not resolve keeps the addresses that it had."""
        self._resolved_at = time.monotonic()
        for name in self._names:
            host, _, port = name.rpartition(":")
            with suppress(OSError, UnicodeError):
                found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
                # One family only, or a replica with both would count twice.
                addresses = [one for one in found if ":" not in one] or [f"[{one}]" for one in found]
                self._found[name] = sorted(f"{address}:{port}" for address in addresses)

    def replicas(self) -> list[Replica]:
        with self._lock:
            current = {address: target for target, addresses in self._found.items() for address in addresses}
            for address, target in current.items():
                if address not in self.known:
                    self.known[address] = Replica(
                        address, self._connect(address, target if target != address else None)
                    )
            # gRPC disconnects a channel that stays idle.
            self.known = {address: one for address, one in self.known.items() if address in current or one.load}
            return [self.known[address] for address in current]

    def attempts(self, key: str | None, timeout: float | None, only: Replica | None = None) -> Iterator["Attempt"]:
        untried, began, errors = [only] if only else self.replicas(), time.monotonic(), list[VinotapError]()
        delays = list(_LONE_RETRY_DELAYS) if len(untried) == 1 and not only else []
        untried_at_first, delay = list(untried), 0.0
        while True:
            replica = self._choose(untried, key)
            untried.remove(replica)
            left = None if timeout is None else timeout - (time.monotonic() - began) - delay
            yield Attempt(replica, self._lock, left, delay, time.monotonic() - began + delay, errors)
            if not untried and delays and errors[-1].reason not in ("OVERLOADED", "MODEL_LOADING", "STORE_UNAVAILABLE"):
                untried, delay = list(untried_at_first), delays.pop(0)
            elif not untried:  # what a service said tells more than that another is gone
                raise next((error for error in reversed(errors) if error.reason != error.code.name), errors[-1])

    def _choose(self, replicas: list[Replica], key: str | None) -> Replica:
        with self._lock:
            now = time.monotonic()
            usable = [replica for replica in replicas if replica.shunned_until < now]
            usable = usable or [min(replicas, key=lambda replica: replica.shunned_until)]
            chosen = min(usable, key=lambda replica: (replica.load, replica.chosen_at))
            if key and len(self.known) > 1:
                # With no memory of the key, a hash gives all clients the same answer.
                home = self._homes.pop(key, None)
                home = home if home in usable else max(usable, key=lambda one: _hash(key, one.address))
                mean = (sum(replica.load for replica in usable) + 1) / len(usable)
                self._homes[key] = chosen = home if home.load < _LOAD_BOUND * mean else chosen
                if len(self._homes) > _REMEMBERED_KEYS:
                    self._homes.popitem(last=False)
            chosen.chosen_at = now
            return chosen


@dataclass
class Attempt:
    """As a context, it turns gRPC's errors into VinotapError, and swallows those that another try may mend."""

    replica: Replica
    _lock: threading.Lock
    timeout: float | None
    delay: float  # to wait before it
    spent: float  # seconds since the first attempt
    errors: list[VinotapError]  # of the attempts before
    streamed: bool = field(default=False, init=False)

    def __enter__(self) -> None:
        with self._lock:
            self.replica.load += 1

    def __exit__(self, kind: object, cause: BaseException | None, traceback: TracebackType | None) -> bool:
        with self._lock:
            self.replica.load -= 1
        if not isinstance(cause, grpc.RpcError | VinotapError):
            return False
        error = cause if isinstance(cause, VinotapError) else translate(cause)
        if is_lost := error.code is grpc.StatusCode.UNAVAILABLE:
            self.replica.shunned_until = time.monotonic() + _SHUN_SECONDS
        if self.streamed or not (is_lost or error.reason == "OVERLOADED"):
            raise error from None
        self.errors.append(error)
        return True


def _hash(key: str, address: str) -> bytes:
    return hashlib.sha256(f"{key} {address}".encode()).digest()


def _is_name(target: str) -> bool:
    host, _, port = target.rpartition(":")
    with suppress(ValueError):
        return not ipaddress.ip_address(host.strip("[]"))
    return port.isdigit() and host not in ("", "localhost") and not target.startswith(("dns:", "unix:"))
