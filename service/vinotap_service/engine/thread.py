"""The thread that owns the engine. Commands reach it by a queue, and its results leave at most once per step."""

import queue
import threading
import time
from collections.abc import Callable

from vinotap_service.engine.core import Engine, Updates
from vinotap_service.engine.job import Job, Token

# Sending a message takes CPU from the model. So with many streams and quick steps, a few steps share one.
_CROWD = 8
_HOLD_SECONDS = 0.08


class EngineThread:
    """`deliver` and `crashed` are called on the engine's thread. Any thread may use the methods and read `load`."""

    def __init__(
        self, engine: Engine, deliver: Callable[[Updates], object], crashed: Callable[[Exception], object]
    ) -> None:
        self.load = engine.load()
        self.step_began: float | None = None  # time.monotonic(), while a step runs
        self._engine = engine
        self._held: Updates = []
        self._deliver = deliver
        self._crashed = crashed
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._commands.put(lambda: self._engine.submit(job))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        self._commands.put(lambda: self._engine.cancel(job, choice))

    def set_paused(self, job: Job, paused: bool) -> None:
        self._commands.put(lambda: self._engine.set_paused(job, paused))

    def stop(self, timeout: float) -> None:
        self._commands.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            delivered_at = 0.0
            while self._obey():
                self.step_began = began = time.monotonic()
                self._held += self._engine.step()
                self.load, self.step_began, now = self._engine.load(), None, time.monotonic()
                next_step_ends = now + (now - began)
                if not (self._can_wait(self._held) and next_step_ends < delivered_at + _HOLD_SECONDS):
                    self._flush()
                    delivered_at = now
        except Exception as error:
            self._crashed(error)

    def _flush(self) -> None:
        if self._held:
            self._deliver(self._held)
            self._held = []

    def _can_wait(self, updates: Updates) -> bool:
        return len(self.load.running) >= _CROWD and all(
            isinstance(update, Token) and not (job.due or job.token_seconds or job.priority) for job, update in updates
        )

    def _obey(self) -> bool:
        """Applies the queued commands, sleeping while there is no work. False means stop."""
        while self._engine.idle or not self._commands.empty():
            self._flush()  # the next step may be far off, or long
            if (command := self._commands.get()) is None:
                return False
            command()
            self.load = self._engine.load()
        return True
