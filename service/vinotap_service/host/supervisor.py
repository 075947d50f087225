"""`vinotap serve`: runs the replicas and the gateway as children, and restarts those that die or freeze."""

import fcntl
import json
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
from vinotap_service.host import handover
from vinotap_service.host.supervised import EXIT_SECONDS, Supervised
from vinotap_service.keys import Keys
from vinotap_service.processes import children, ports
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_LONGEST_SOCKET_FOLDER = 90  # a Unix socket's whole path may have 107 bytes
_SPARE_BYTES = 256 * MIB  # stays free while a successor loads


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
        fcntl.flock(os.open(private, os.O_RDONLY), fcntl.LOCK_SH)  # or systemd-tmpfiles would delete old sockets
        supervisor = _Supervisor(*_start(settings, given, models, private), settings, signals)
        try:
            return supervisor.run()
        finally:
            supervisor.stop()


def _start(
    settings: Settings, given: dict[str, str], models: list[str], private: str
) -> tuple[list[Supervised], Supervised]:
    network, tls = settings.network, settings.security.tls_cert
    wanted: dict[str, int | None] = {"--http-port": network.http_port}
    cores = resources.cpu_quota() or min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    environments, targets, sockets = [], [], dict[str, str]()
    for index in range(network.replicas):
        own: dict[str, object] = {}
        for name, first in ("grpc_port", network.grpc_port), ("health_port", network.health_port):
            if first and first + index > 65535:
                raise StartupError(f"--replicas {network.replicas} needs ports past 65535; lower {flag_name(name)}.")
            if first:
                own[name] = wanted[f"{flag_name(name)}{f' (replica {index + 1})' * bool(index)}"] = first + index
        # Strangers who fill the gRPC port cannot keep the gateway from a socket, and it needs no certificate there.
        if tls or len(os.fsencode(private)) <= _LONGEST_SOCKET_FOLDER:
            own["grpc_socket"] = f"{private}/{index}.sock"
        environments.append(environment := _as_variables(given | own))
        if network.replicas > 1:
            environment[resources.CORE_SHARE] = max(1, (cores + index) // network.replicas)
        else:
            environment[handover.REPLACEABLE] = 1
        local = ports.address(ports.dialable(network.host), network.grpc_port + index)
        targets.append(f"unix:{own['grpc_socket']}" if tls else local)
        sockets |= {local: f"unix:{own['grpc_socket']}"} if "grpc_socket" in own else {}
    ports.require_free(network.host, wanted)
    # Held here, so that callers wait for a new gateway and are not refused.
    listener = ports.listen(network.host, network.http_port, "--http-port")
    command = ["service", *(["--", *models] if models else [])]
    replicas = [Supervised(f"Replica {number}", command, own) for number, own in enumerate(environments, 1)]
    variables = _as_variables(given | {"target": ",".join(targets)}) | {ports.SOCKETS: json.dumps(sockets)}
    return replicas, Supervised("The gateway", ["gateway"], variables, listener)


def _as_variables(flags: Mapping[str, object]) -> dict[str, object]:
    return {variable_name(name): value for name, value in flags.items()}


class _Supervisor:
    def __init__(self, replicas: list[Supervised], gateway: Supervised, settings: Settings, signals: list[int]) -> None:
        self._replicas = replicas
        self._gateways = [gateway]  # the last is the one to keep
        self._successor: Supervised | None = None  # of a lone replica, until it serves
        self._leaving: list[Supervised] = []  # replicas that are ending for good
        self._rolling: list[Supervised] = []  # those that a SIGHUP has yet to replace
        self._signals = signals
        self._grace = settings.operation.grace_period
        self._patience = children.frozen_after(settings.limits.stall_timeout)

    def run(self) -> int:
        while not {signal.SIGINT, signal.SIGTERM} & set(self._signals):
            for part in (*self._replicas, self._gateways[-1]):
                if part.is_alive(self._patience) or signal.SIGINT in self._signals:
                    continue
                if not part.has_served:  # a first start that fails would only fail again
                    if part.process.returncode != 1:  # with 1, it has said why itself
                        log.error("%s ended with status %d", part.name, part.process.returncode)
                    return 1
                if not (self._successor and part in self._replicas):
                    part.restart_when_due()
            self._see_off()
            if self._successor:
                self._follow(self._successor)
            else:
                self._roll()
            time.sleep(_POLL_SECONDS)
        return 0

    def stop(self) -> None:
        # The replicas go first, so that the gateway can still pass their last events on.
        _stop([*self._replicas, *self._leaving, *filter(None, [self._successor])], self._signals, self._grace)
        if listener := self._gateways[0].listener:
            listener.close()
        _stop(self._gateways, self._signals, self._grace)

    def _see_off(self) -> None:
        for old in (*self._leaving, *self._gateways[:-1]):
            if not old.is_alive(self._patience):
                (self._leaving if old in self._leaving else self._gateways).remove(old)
                old.close()
            elif self._gateways[-1].is_serving and not old.is_ending:
                old.end(signal.SIGTERM, self._grace)

    def _roll(self) -> None:
        while signal.SIGHUP in self._signals:
            self._signals.remove(signal.SIGHUP)
            self._rolling = [*self._replicas, self._gateways[-1]]  # a new gateway may need the new service
        if not self._rolling or not all(replica.is_serving for replica in self._replicas):
            return
        if self._rolling[0] not in self._replicas:
            self._gateways.append(self._rolling.pop(0).successor())
        elif len(self._replicas) > 1:
            self._rolling.pop(0).end(signal.SIGTERM, self._grace)
        elif not self._leaving:  # a port is shared by two at most
            self._start_successor(self._rolling.pop(0))

    def _start_successor(self, old: Supervised) -> None:
        if not old.report.startswith("{"):  # after a downgrade
            self._restart_in_place("its release cannot hand over")
            return
        report: handover.Report = json.loads(old.report)
        held = resources.resident_bytes(old.process.pid)
        # A KV cache takes at most half of the free memory, and a smaller one could shorten the context.
        needed = held + 2 * report["cache_bytes"] + _SPARE_BYTES
        if needed > (free := resources.available_memory()):
            self._restart_in_place(f"a second one needs {needed // MIB} MiB of memory, and {free // MIB} MiB is free")
            return
        log.info("%s serves on while its successor starts", old.name)
        old.process.send_signal(handover.SHARE_PORTS)
        facts = handover.Predecessor(**report, resident_bytes=held)
        self._successor = old.successor({handover.PREDECESSOR: json.dumps(facts)})

    def _follow(self, successor: Supervised) -> None:
        [old] = self._replicas
        if not successor.is_alive(self._patience):
            message = "%s is not replaced: its successor ended with status %d. Fix the cause, and send SIGHUP again"
            log.error(message, old.name, successor.process.returncode)
            old.process.send_signal(handover.KEEP_PORTS)
            successor.close()
            self._rolling = []
        elif successor.is_serving:
            log.info("%s has handed over to its successor, and finishes its requests", old.name)
            old.end(handover.RETIRE, handover.SETTLING_SECONDS + self._grace)
            self._replicas = [successor]
            self._leaving.append(old)
        elif signal.SIGHUP in self._signals:  # it may hang, or have read settings that are now out of date
            log.warning("%s gets another successor, since SIGHUP came before the last one served", old.name)
            successor.end(signal.SIGTERM, 0)
            self._leaving.append(successor)
        elif resources.available_memory() < _SPARE_BYTES:  # new settings or a conversion can take more than foreseen
            successor.end(signal.SIGTERM, 0)
            self._leaving.append(successor)
            self._restart_in_place("memory ran short while its successor was loading")
        else:
            return
        self._successor = None

    def _restart_in_place(self, why: str) -> None:
        [replica] = self._replicas
        log.warning("%s is stopped and started again, and requests fail meanwhile: %s", replica.name, why)
        replica.end(signal.SIGTERM, self._grace)


def _stop(parts: list[Supervised], signals: list[int], grace: float) -> None:
    """SIGINT ends them at once, also while they drain."""
    sent: int | None = None
    while sent is None or (parts := [part for part in parts if part.is_alive(EXIT_SECONDS)]):
        if sent != (number := signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM):
            for part in parts:
                part.end(sent := number, 0 if number == signal.SIGINT else grace)
        time.sleep(_POLL_SECONDS)
