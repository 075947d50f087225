"""`vinotap serve`: runs the replicas and the gateway as children, and restarts those that die or freeze."""

import logging
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil

from vinotap_service import children, resources
from vinotap_service.cli import ports
from vinotap_service.cli.settings import Settings, flag_name, variable_name
from vinotap_service.errors import StartupError
from vinotap_service.keys import Keys

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FROZEN_SECONDS = 15
_EXIT_SECONDS = 8  # beyond the grace period
_FIRST_BACKOFF, _LONGEST_BACKOFF, _STABLE_SECONDS = 0.5, 30.0, 60


class _Part:
    def __init__(self, name: str, command: str, flags: dict[str, object]) -> None:
        self.name = name
        self.has_served = False
        self._command = command
        self._environment = {variable_name(flag): str(value) for flag, value in flags.items()}
        self._backoff = _FIRST_BACKOFF
        self._pulses, self._their_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.start()

    def start(self) -> None:
        self._heard()  # what the last process left
        environment = {**self._environment, children.PULSE: str(self._their_end)}
        self.process = children.spawn(
            "vinotap_service", self._command, environment=environment, inherit=[self._their_end]
        )
        self.heard_at: float | None = None  # None until it serves
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        self._kill_at: float | None = None

    def end(self, number: int, grace: float) -> None:
        self.process.send_signal(number)
        self._kill_at = time.monotonic() + grace + _EXIT_SECONDS

    def is_alive(self, patience: float) -> bool:
        """Kills it if it has frozen, or takes too long to end."""
        now = time.monotonic()
        if self._heard():
            self.heard_at, self.has_served = now, True
        if self.process.poll() is None and now > (self._kill_at or (self.heard_at or now) + patience):
            log.error("%s does not answer, and is killed", self.name)
            self.process.kill()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
        return self.process.poll() is None

    def restart_when_due(self) -> None:
        now = time.monotonic()
        if self._restart_at is None:
            self.heard_at = None
            if self._kill_at or now - self._started_at > _STABLE_SECONDS:
                self._backoff = _FIRST_BACKOFF
            facts = self.name, self.process.returncode, self._backoff
            log.log(
                logging.INFO if self._kill_at else logging.ERROR, "%s ended with status %d; restarting in %g s", *facts
            )
            self._restart_at, self._backoff = now + self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
        elif now > self._restart_at:
            self.start()

    @property
    def is_serving(self) -> bool:
        return bool(self.heard_at and not self._kill_at)

    def _heard(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self._pulses, 65536))
        return False


def supervise(settings: Settings, given: dict[str, str]) -> int:
    """`given` holds the flags as they were typed. They reach the children as variables."""
    Keys(settings.api_key, settings.api_key_file)  # so that a bad key is told once, and not by each child
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, frame: signals.append(received))
    with tempfile.TemporaryDirectory(prefix="vinotap-") as private:
        replicas, gateway = _start(settings, given, private)
        try:
            return _keep_running(replicas, gateway, signals, settings)
        finally:
            # The replicas go first, so that the gateway can still pass their last events on.
            for parts in (replicas, [gateway]):
                _stop(parts, signals, settings.grace_period)


def _start(settings: Settings, given: dict[str, str], private: str) -> tuple[list[_Part], _Part]:
    wanted: dict[str, int | None] = {"--http-port": settings.http_port}
    own_flags, targets = [], []
    for index in range(settings.replicas):
        own: dict[str, object] = {}
        for name, first in ("grpc_port", settings.grpc_port), ("health_port", settings.health_port):
            if first and first + index > 65535:
                raise StartupError(f"--replicas {settings.replicas} needs ports past 65535; lower {flag_name(name)}.")
            if first:
                own[name] = wanted[f"{flag_name(name)}{f' (replica {index + 1})' * bool(index)}"] = first + index
        if settings.replicas > 1 and not settings.threads:
            cores = resources.cpu_quota() or min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
            own["threads"] = max(1, (cores + index) // settings.replicas)
        if settings.tls_cert:  # the certificate need not name loopback, nor the gateway have one of its own
            own["grpc_socket"] = f"{private}/{index}.sock"
        own_flags.append(own)
        local = ports.address(ports.dialable(settings.host), settings.grpc_port + index)
        targets.append(f"unix:{own['grpc_socket']}" if settings.tls_cert else local)
    ports.require_free(settings.host, wanted)
    replicas = [_Part(f"Replica {number}", "service", {**given, **own}) for number, own in enumerate(own_flags, 1)]
    return replicas, _Part("The gateway", "gateway", {**given, "target": ",".join(targets)})


def _keep_running(replicas: list[_Part], gateway: _Part, signals: list[int], settings: Settings) -> int:
    rolling: list[_Part] = []
    while not {signal.SIGINT, signal.SIGTERM} & set(signals):
        for part in (*replicas, gateway):
            if part.is_alive(min(_FROZEN_SECONDS, max(settings.stall_timeout, 2))) or signal.SIGINT in signals:
                continue
            if not part.has_served:  # a first start that fails would only fail again
                if part.process.returncode != 1:  # with 1, it has said why itself
                    log.error("%s ended with status %d", part.name, part.process.returncode)
                return 1
            part.restart_when_due()
        if signal.SIGHUP in signals:
            signals.remove(signal.SIGHUP)
            rolling = list(replicas)
        if rolling and all(replica.is_serving for replica in replicas):
            rolling.pop(0).end(signal.SIGTERM, settings.grace_period)
        time.sleep(_POLL_SECONDS)
    return 0


def _stop(parts: list[_Part], signals: list[int], grace: float) -> None:
    """SIGINT ends them at once, also while they drain."""
    sent: int | None = None
    while sent is None or (parts := [part for part in parts if part.is_alive(_EXIT_SECONDS)]):
        if sent != (number := signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM):
            for part in parts:
                part.end(sent := number, 0 if number == signal.SIGINT else grace)
        time.sleep(_POLL_SECONDS)
