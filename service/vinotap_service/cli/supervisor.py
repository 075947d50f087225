"""`vinotap serve`: runs the replicas and the gateway as children, and restarts those that die or freeze."""

import logging
import os
import signal
import tempfile
import time

import psutil

from vinotap_service import resources
from vinotap_service.cli.parts import EXIT_SECONDS, Part
from vinotap_service.cli.settings import Settings, flag_name
from vinotap_service.errors import StartupError
from vinotap_service.keys import Keys
from vinotap_service.processes import ports

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FROZEN_SECONDS = 15


def supervise(settings: Settings, given: dict[str, str]) -> int:
    """`given` holds the flags as they were typed. They reach the children as variables."""
    Keys(settings.api_key, settings.api_key_file)  # so that a bad key is told once, and not by each child
    signals: list[int] = []
    had_terminal = os.isatty(2)

    def note(number: int, frame: object) -> None:
        hung_up = number == signal.SIGHUP and had_terminal and not os.isatty(2)  # and so not a call for a restart
        signals.append(signal.SIGTERM if hung_up else number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, note)
    with tempfile.TemporaryDirectory(prefix="vinotap-") as private:
        replicas, gateways = _start(settings, given, private)
        try:
            return _keep_running(replicas, gateways, signals, settings)
        finally:
            # The replicas go first, so that the gateway can still pass their last events on.
            _stop(replicas, signals, settings.grace_period)
            if listener := gateways[0].listener:
                listener.close()
            _stop(gateways, signals, settings.grace_period)


def _start(settings: Settings, given: dict[str, str], private: str) -> tuple[list[Part], list[Part]]:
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
    # Held here, so that callers wait for a new gateway and are not refused.
    listener = ports.listen(settings.host, settings.http_port, "--http-port")
    replicas = [Part(f"Replica {number}", "service", {**given, **own}) for number, own in enumerate(own_flags, 1)]
    return replicas, [Part("The gateway", "gateway", {**given, "target": ",".join(targets)}, listener)]


def _keep_running(replicas: list[Part], gateways: list[Part], signals: list[int], settings: Settings) -> int:
    """The last of `gateways` is the one to keep."""
    rolling: list[Part] = []
    patience = min(_FROZEN_SECONDS, max(settings.stall_timeout, 2))
    while not {signal.SIGINT, signal.SIGTERM} & set(signals):
        for part in (*replicas, gateways[-1]):
            if part.is_alive(patience) or signal.SIGINT in signals:
                continue
            if not part.has_served:  # a first start that fails would only fail again
                if part.process.returncode != 1:  # with 1, it has said why itself
                    log.error("%s ended with status %d", part.name, part.process.returncode)
                return 1
            part.restart_when_due()
        for old in gateways[:-1]:
            if not old.is_alive(patience):
                gateways.remove(old)
                old.close()
            elif gateways[-1].is_serving and not old.is_ending:
                old.end(signal.SIGTERM, settings.grace_period)
        if signal.SIGHUP in signals:
            signals.remove(signal.SIGHUP)
            rolling = [*replicas, gateways[-1]]  # a new gateway may need the new service
        if rolling and all(replica.is_serving for replica in replicas):
            if (part := rolling.pop(0)) in replicas:
                part.end(signal.SIGTERM, settings.grace_period)
            else:
                gateways.append(part.successor())
        time.sleep(_POLL_SECONDS)
    return 0


def _stop(parts: list[Part], signals: list[int], grace: float) -> None:
    """SIGINT ends them at once, also while they drain."""
    sent: int | None = None
    while sent is None or (parts := [part for part in parts if part.is_alive(EXIT_SECONDS)]):
        if sent != (number := signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM):
            for part in parts:
                part.end(sent := number, 0 if number == signal.SIGINT else grace)
        time.sleep(_POLL_SECONDS)
