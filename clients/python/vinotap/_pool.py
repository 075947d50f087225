"""The replicas: their addresses, what is known of each, and the choice among those that can take a call."""

import hashlib
import ipaddress
import math
import re
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import grpc

from vinotap import names
from vinotap.errors import VinotapError, translate
from vinotap.v1 import (
    conversation_pb2_grpc,
    embedding_pb2_grpc,
    generation_pb2_grpc,
    model_pb2_grpc,
    response_pb2_grpc,
    status_pb2,
    status_pb2_grpc,
    transcription_pb2_grpc,
)

_STUBS = (
    generation_pb2_grpc.GenerationServiceStub,
    conversation_pb2_grpc.ConversationServiceStub,
    response_pb2_grpc.ResponseServiceStub,
    status_pb2_grpc.StatusServiceStub,
    model_pb2_grpc.ModelServiceStub,
    embedding_pb2_grpc.EmbeddingServiceStub,
    transcription_pb2_grpc.TranscriptionServiceStub,
)
_LOAD_BOUND = 1.5  # affinity gives way once a replica's load is this many times the mean
_SHUN_SECONDS = 2
_RESOLVE_SECONDS = 5
_REMEMBERED_KEYS = 65_536
_BEST_STATE_FIRST = (
    status_pb2.MODEL_STATE_READY,
    status_pb2.MODEL_STATE_LOADING,
    status_pb2.MODEL_STATE_DRAINING,
    status_pb2.MODEL_STATE_ABSENT,
    status_pb2.MODEL_STATE_FAILED,
)
# Errors that concern one model, while the replica's other models serve on.
_MODEL_FAULTS = ("MODEL_FAILED", "MODEL_LOADING")
_MOST_RUNS = 2  # a request may itself be what kills its replica, and must not get to kill them all
_NOT_RUN = "The request was not run."  # how the service ends a MODEL_FAILED that only refuses
# gRPC's words for a call that found no connection, and a proxy's status when it has no replica to send it to.
_NEVER_SENT = re.compile("failed to connect to all|resolution failed|errors resolving|header with status: 503")


class Replica:
    def __init__(self, address: str, channel: Any) -> None:
        self.address = address
        self.channel = channel
        self.methods: dict[str, Any] = {name: call for stub in _STUBS for name, call in vars(stub(channel)).items()}
        self.methods["Check"] = channel.unary_unary("/grpc.health.v1.Health/Check")
        self.load = 0  # this client's calls
        self.shunned_until = self.chosen_at = 0.0
        self.hosted: list[status_pb2.HostedModel] = []  # from its last status, and kept while it is down
        self.states: dict[str, int] = {}  # by model id; empty while the replica as a whole is not ready
        self.is_silent = False  # whether the last request for its status failed
        self.asked_at = self.heard_at = -math.inf
        self.unanswered_since = math.inf

    def record(self, outcome: status_pb2.GetStatusResponse | VinotapError) -> None:
        """Takes in the outcome of a GetStatus call."""
        if not isinstance(outcome, VinotapError):
            self.hosted, self.heard_at, self.is_silent = names.hosted_by(outcome), time.monotonic(), False
            is_ready = outcome.state == status_pb2.STATE_READY
            self.states = {one.model.id: one.state for one in self.hosted if is_ready}
        elif outcome.code is grpc.StatusCode.UNAUTHENTICATED:  # the next caller may have a valid key
            self.asked_at, self.is_silent = -math.inf, False
        else:
            self.states, self.is_silent = {}, True
            if outcome.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                return
        self.unanswered_since = math.inf

    @staticmethod
    def rank_of(state: int | None) -> int:
        """Lower for a state in which a model will answer sooner."""
        return _BEST_STATE_FIRST.index(state) if state in _BEST_STATE_FIRST else len(_BEST_STATE_FIRST)


@dataclass(frozen=True)
class Route:
    """Where a call may go."""

    replicas: Mapping[Replica, str]  # each with the model's id there, or "" if the call is not routed by model
    name: str | None = None  # the model name to send, if the call is routed by model
    is_exact: bool = False  # whether a replica must refuse the name if it lacks that model


class Pool:
    """Safe to share between threads. `connect` is given an address and, if a name led to it, that name."""

    def __init__(self, targets: Sequence[str], connect: Callable[[str, str | None], Any]) -> None:
        self.known: dict[str, Replica] = {}  # includes those that DNS has dropped but that still stream
        self._found: dict[str, list[str]] = {target: [target] for target in targets}
        self._names = list(filter(_is_name, targets))
        self._connect = connect
        self._resolved_at = -math.inf
        self._homes: OrderedDict[str, Replica] = OrderedDict()
        self.lock = threading.Lock()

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
                # IPv4 if there is any, else IPv6: a replica that has both must not count twice.
                addresses = [one for one in found if ":" not in one] or [f"[{one}]" for one in found]
                self._found[name] = sorted(f"{address}:{port}" for address in addresses)

    def replicas(self) -> list[Replica]:
        with self.lock:
            current = {address: target for target, addresses in self._found.items() for address in addresses}
            for address, target in current.items():
                if address not in self.known:
                    self.known[address] = Replica(
                        address, self._connect(address, target if target != address else None)
                    )
            # A dropped replica's channel needs no closing: gRPC disconnects it once it is idle.
            self.known = {address: one for address, one in self.known.items() if address in current or one.load}
            return [self.known[address] for address in current]

    def choose(self, replicas: list[Replica], route: Route, key: str | None) -> Replica:
        """Among replicas that are up and have the model readiest: the affinity key's home, else the least loaded."""
        with self.lock:
            now = time.monotonic()
            usable = [replica for replica in replicas if replica.shunned_until < now]
            usable = usable or [min(replicas, key=lambda replica: replica.shunned_until)]
            ranks = {one: one.rank_of(one.states.get(route.replicas[one])) for one in usable}
            usable = [replica for replica in usable if ranks[replica] == min(ranks.values())]
            chosen = min(usable, key=lambda replica: (replica.load, replica.chosen_at))
            if key and len(self.known) > 1:
                # For a new key, rendezvous hashing makes all clients pick the same replica.
                home = self._homes.pop(key, None)
                home = home if home in usable else max(usable, key=lambda one: _hash(key, one.address))
                mean = (sum(replica.load for replica in usable) + 1) / len(usable)
                self._homes[key] = chosen = home if home.load < _LOAD_BOUND * mean else chosen
                if len(self._homes) > _REMEMBERED_KEYS:
                    self._homes.popitem(last=False)
            chosen.chosen_at = now
            if chosen.states.get(model := route.replicas[chosen]) == status_pb2.MODEL_STATE_ABSENT:
                chosen.states[model] = status_pb2.MODEL_STATE_LOADING  # so that the next call loads no second copy
            return chosen


@dataclass
class Attempt:
    """As a context, it turns gRPC's errors into VinotapError, and swallows those that another try may mend."""

    replica: Replica
    route: Route
    _lock: threading.Lock
    timeout: float | None
    spent: float  # seconds since the call began
    errors: list[VinotapError]  # of the attempts before
    streamed: bool = field(default=False, init=False)

    def __enter__(self) -> Self:
        with self._lock:
            self.replica.load += 1
        return self

    def __exit__(self, kind: object, cause: BaseException | None, traceback: TracebackType | None) -> bool:
        with self._lock:
            self.replica.load -= 1
        if not isinstance(cause, grpc.RpcError | VinotapError):
            return False
        error = cause if isinstance(cause, VinotapError) else translate(cause)
        is_lost = error.code is grpc.StatusCode.UNAVAILABLE
        if error.reason not in _MODEL_FAULTS and is_lost:
            self.replica.shunned_until = time.monotonic() + _SHUN_SECONDS
        elif is_lost and (model := self.route.replicas[self.replica]):
            self.replica.states[model] = status_pb2.MODEL_STATE_FAILED
        has_moved = error.reason == "MODEL_NOT_FOUND" and self.route.name is not None
        if self.streamed or not (is_lost or has_moved or error.reason == "OVERLOADED"):
            raise error from None
        self.errors.append(error)
        if sum(map(_may_have_run, self.errors)) >= _MOST_RUNS:
            raise error from None
        return True


def _may_have_run(error: VinotapError) -> bool:
    """Whether the request may have been running when its replica, or its model's worker, died."""
    if error.reason == "UNAVAILABLE":
        return not _NEVER_SENT.search(error.message)
    return error.reason in ("MODEL_FAILED", "INCOMPLETE_STREAM") and not error.message.endswith(_NOT_RUN)


def _hash(key: str, address: str) -> bytes:
    return hashlib.sha256(f"{key} {address}".encode()).digest()


def _is_name(target: str) -> bool:
    host, _, port = target.rpartition(":")
    with suppress(ValueError):
        return not ipaddress.ip_address(host.strip("[]"))
    return port.isdigit() and host not in ("", "localhost") and not target.startswith(("dns:", "unix:"))
