"""Child processes that cannot outlive their parent, even if it is killed."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

_LIFELINE = "_VINOTAP_LIFELINE"
PULSE = "_VINOTAP_PULSE"  # a descriptor that a child writes to while it is serving
_spawned = threading.Event()


def spawn(
    module: str,
    *arguments: str,
    environment: Mapping[str, str] | None = None,
    inherit: Sequence[int] = (),
    apart: bool = False,
) -> subprocess.Popen[bytes]:
    """Runs a module that calls `follow_parent`. Its standard input is a pipe that closes when this process ends."""
    return subprocess.Popen(
        # -P: a folder named like one of our imports in the working directory must not shadow it.
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,
        pass_fds=inherit,
        start_new_session=apart,  # out of reach of Ctrl-C, which Python answers with a traceback
        env={**os.environ, **(environment or {}), _LIFELINE: "1"},
    )


def follow_parent(number: signal.Signals = signal.SIGTERM) -> None:
    """In a process that `spawn` started, raises the signal once the parent is gone."""
    if os.environ.pop(_LIFELINE, None):
        _spawned.set()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # one sent to the whole group is meant for the parent
        threading.Thread(target=_watch, args=(number,), name="lifeline", daemon=True).start()


def pulse(report: str = "") -> None:
    """Tells the supervisor that this process is serving. `report` is one line."""
    if descriptor := os.environ.get(PULSE):
        with suppress(OSError):  # the parent is gone, or not reading
            os.write(int(descriptor), f"{report}\n".encode())


def frozen_after(stall_timeout: float) -> float:
    """The seconds of silence after which a process counts as frozen."""
    return min(15, max(stall_timeout, 2))


def family() -> list[psutil.Process]:
    """This process, with the one that spawned it and all of their children."""
    head = (_spawned.is_set() and psutil.Process().parent()) or psutil.Process()
    return [head, *head.children(recursive=True)]


def _watch(number: signal.Signals) -> None:
    os.read(0, 1)
    os.kill(os.getpid(), number)
