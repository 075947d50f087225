"""A port's connections: their number, their time limits, and which one gives way when the port is full."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from vinotap.fairness import Pace

Phase = Literal["head", "busy", "idle", "closed"]

_IDLE_SECONDS = 75  # outlasts the pools of clients, which would otherwise race with its closing


@dataclass(frozen=True, slots=True)
class PortLimits:
    max_connections: int
    header_timeout: float
    progress_timeout: float


class Port:
    def __init__(self, limits: PortLimits) -> None:
        self.limits = limits
        self.open: set[Connection] = set()
        # Those that serve no tenant's request now, oldest first, by the tenant that last used each.
        self.spare: defaultdict[str | None, dict[Connection, None]] = defaultdict(dict)
        self.keyless_replies = Pace(rate=100, burst=200, longest_wait=0.5)
        self.wasted_seconds = Pace(rate=0.1, burst=0.1, longest_wait=1)  # on reading what no request needs

    def make_room(self) -> bool:
        """Whoever has the most spare connections loses the one that has waited longest."""
        if len(self.open) < self.limits.max_connections:
            return True
        if crowd := max(self.spare[None], *self.spare.values(), key=len):
            next(iter(crowd)).drop()
        return bool(crowd)


class Connection:
    """From the moment that it is accepted, through the TLS handshake and any upgrade to a WebSocket."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.opening: asyncio.Task[object] | None = None
        self.transport: asyncio.Transport | None = None
        self._tenant: str | None = None
        self._phase: Phase = "busy"
        self._deadline: asyncio.TimerHandle | None = None
        self._write_deadline: asyncio.TimerHandle | None = None
        port.open.add(self)
        self.enter("head")

    def enter(self, phase: Phase) -> None:
        """Starts the time limit of a new phase. "head" is any wait for bytes that no request is reading."""
        if self._phase in (phase, "closed"):
            return
        self._phase = phase
        if self._deadline:
            self._deadline.cancel()
        if phase in ("head", "idle"):
            seconds = self.port.limits.header_timeout if phase == "head" else _IDLE_SECONDS
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.drop)
            self.port.spare[self._tenant][self] = None

    def claim(self, tenant: str | None) -> None:
        """Called once a request's key is checked. While it serves a tenant, the connection gives way to no other."""
        if self._phase == "busy":
            self.port.spare[self._tenant].pop(self, None)
            self._tenant = tenant
            if tenant is None:
                self.port.spare[None][self] = None

    def await_reader(self, is_stuck: bool) -> None:
        if self._write_deadline:
            self._write_deadline.cancel()
        if is_stuck:
            self._write_deadline = asyncio.get_running_loop().call_later(self.port.limits.progress_timeout, self.drop)

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()  # `close` would wait for a caller who does not read
        elif self.opening:
            self.opening.cancel()
        self.forget()

    def forget(self) -> None:
        self.enter("closed")
        self.await_reader(False)
        self.port.open.discard(self)
        self.port.spare[self._tenant].pop(self, None)
        self.opening = self.transport = None
