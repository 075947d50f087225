"""One child of the supervisor, through all of its restarts."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from vinotap_service.processes import children, ports

log = logging.getLogger(__name__)

EXIT_SECONDS = 8  # beyond the grace period
_FIRST_BACKOFF, _LONGEST_BACKOFF, _STABLE_SECONDS = 0.5, 30.0, 60


class Supervised:
    def __init__(
        self,
        name: str,
        command: list[str],
        variables: dict[str, object],
        listener: socket.socket | None = None,
        at_first: Mapping[str, object] | None = None,
    ) -> None:
        """`at_first` holds variables that a restart does not get."""
        self.name = name
        self.has_served = False
        self.report = ""  # from its last pulse
        self._command = command
        self._variables = variables
        self.listener = listener
        self._backoff = _FIRST_BACKOFF
        self._pulses, self._their_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.start(at_first)

    def start(self, extra: Mapping[str, object] | None = None) -> None:
        self._heard()  # what the last process left
        handed = {children.PULSE: self._their_end} | ({ports.LISTENER: self.listener.fileno()} if self.listener else {})
        environment = {name: str(value) for name, value in {**self._variables, **(extra or {}), **handed}.items()}
        self.process = children.spawn(
            "vinotap_service", *self._command, environment=environment, inherit=list(handed.values())
        )
        self.heard_at: float | None = None  # None until it serves
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        self._kill_at: float | None = None

    def successor(self, at_first: Mapping[str, object] | None = None) -> "Supervised":
        """Another like this one, on the same listener. If it cannot start, it is tried again."""
        successor = Supervised(self.name, self._command, self._variables, self.listener, at_first)
        successor.has_served = True
        return successor

    def close(self) -> None:
        """Once it has ended for good."""
        os.close(self._pulses)
        os.close(self._their_end)

    def end(self, number: int, grace: float) -> None:
        self.process.send_signal(number)
        self._kill_at = time.monotonic() + grace + EXIT_SECONDS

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
    def is_ending(self) -> bool:
        return self._kill_at is not None

    @property
    def is_serving(self) -> bool:
        return bool(self.heard_at and not self.is_ending)

    def _heard(self) -> bool:
        with suppress(BlockingIOError):
            self.report = os.read(self._pulses, 65536).decode().splitlines()[-1]
            return True
        return False
