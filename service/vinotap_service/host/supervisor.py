"""`vinotap serve`: runs the replicas and the gateway as children, and restarts those that die or freeze."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Mapping

import psutil

from vinotap_service import resources
from vinotap_service.config.flags import flag_name, variable_name
from vinotap_service.config.schema import Settings
from vinotap_service.errors import StartupError
from vinotap_service.host.supervised import EXIT_SECONDS, Supervised
from vinotap_service.keys import Keys
from vinotap_service.processes import children, ports

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def supervise(settings: Settings, given: dict[str, str], models: list[str]) -> int:
    """`given` holds the flags as they were typed. They reach the children as variables."""
    Keys(
        settings.security.api_key, settings.security.api_key_file
    )  # so that a bad key is told once, and not by each child
    signals: list[int] = []
    had_terminal = os.isatty(2)

    def note(number: int, frame: object) -> None:
        hung_up = number == signal.SIGHUP and had_terminal and not os.isatty(2)  # and so not a call for a restart
        signals.append(signal.SIGTERM if hung_up else number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, note)
    with tempfile.TemporaryDirectory(prefix="vinotap-") as private:
        replicas, gateways = _start(settings, given, models, private)
        try:
            return _keep_running(replicas, gateways, signals, settings)
        finally:
            # The replicas go first, so that the gateway can still pass their last events on.
            _stop(replicas, signals, settings.operation.grace_period)
            if listener := gateways[0].listener:
                listener.close()
            _stop(gateways, signals, settings.operation.grace_period)


def _start(
    settings: Settings, given: dict[str, str], models: list[str], private: str
) -> tuple[list[Supervised], list[Supervised]]:
    network, tls = settings.network, settings.security.tls_cert
    wanted: dict[str, int | None] = {"--http-port": network.http_port}
    cores = resources.cpu_quota() or min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    environments, targets = [], []
    for index in range(network.replicas):
        own: dict[str, object] = {}
        for name, first in ("grpc_port", network.grpc_port), ("health_port", network.health_port):
            if first and first + index > 65535:
                raise StartupError(f"--replicas {network.replicas} needs ports past 65535; lower {flag_name(name)}.")
            if first:
                own[name] = wanted[f"{flag_name(name)}{f' (replica {index + 1})' * bool(index)}"] = first + index
        if tls:  # the certificate need not name loopback, nor the gateway have one of its own
            own["grpc_socket"] = f"{private}/{index}.sock"
        share = {resources.CORE_SHARE: max(1, (cores + index) // network.replicas)} if network.replicas > 1 else {}
        environments.append(_as_variables(given | own) | share)
        local = ports.address(ports.dialable(network.host), network.grpc_port + index)
        targets.append(f"unix:{own['grpc_socket']}" if tls else local)
    ports.require_free(network.host, wanted)
    # Held here, so that callers wait for a new gateway and are not refused.
    listener = ports.listen(network.host, network.http_port, "--http-port")
    command = ["service", *(["--", *models] if models else [])]
    replicas = [Supervised(f"Replica {number}", command, own) for number, own in enumerate(environments, 1)]
    return replicas, [
        Supervised("The gateway", ["gateway"], _as_variables(given | {"target": ",".join(targets)}), listener)
    ]


def _as_variables(flags: Mapping[str, object]) -> dict[str, object]:
    return {variable_name(name): value for name, value in flags.items()}


def _keep_running(
    replicas: list[Supervised], gateways: list[Supervised], signals: list[int], settings: Settings
) -> int:
    """The last of `gateways` is the one to keep."""
    rolling: list[Supervised] = []
    patience = children.frozen_after(settings.limits.stall_timeout)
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
                old.end(signal.SIGTERM, settings.operation.grace_period)
        if signal.SIGHUP in signals:
            signals.remove(signal.SIGHUP)
            rolling = [*replicas, gateways[-1]]  # a new gateway may need the new service
        if rolling and all(replica.is_serving for replica in replicas):
            if (part := rolling.pop(0)) in replicas:
                part.end(signal.SIGTERM, settings.operation.grace_period)
            else:
                gateways.append(part.successor())
        time.sleep(_POLL_SECONDS)
    return 0


def _stop(parts: list[Supervised], signals: list[int], grace: float) -> None:
    """SIGINT ends them at once, also while they drain."""
    sent: int | None = None
    while sent is None or (parts := [part for part in parts if part.is_alive(EXIT_SECONDS)]):
        if sent != (number := signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM):
            for part in parts:
                part.end(sent := number, 0 if number == signal.SIGINT else grace)
        time.sleep(_POLL_SECONDS)
