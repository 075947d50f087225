"""The thread that owns the engine. Commands reach it by a queue, and its results leave at most once per step."""

import math
import queue
import threading
import time
from collections.abc import Callable

from vinotap_service.engine.job import Token
from vinotap_service.engine.stepper import Load, Stepper, Updates

# Sending a message takes CPU from the model. So quick steps share one, and more of them with many streams.
_CROWD = 8
_HOLD_SECONDS, _CROWD_HOLD_SECONDS = 0.03, 0.08
_OPENING_TOKENS = 16  # a caller waits on these: a suggestion, a label, or the first words to read


class EngineThread:
    """The callbacks are called on the engine's thread. Any thread may use the methods and read the attributes.

    It runs steps only during a turn. `yield_turn` says that it holds none, and whether it has work.
    """

    def __init__(
        self,
        engine: Stepper,
        deliver: Callable[[Updates, Load], object],
        yield_turn: Callable[[bool], object],
        crashed: Callable[[Exception], object],
    ) -> None:
        self.load = self._delivered_load = engine.load()
        self.step_began: float | None = None  # time.monotonic(), while a step runs
        self._engine = engine
        self._held: Updates = []
        self._deliver, self._yield_turn, self._crashed = deliver, yield_turn, crashed
        self._turn_ends: float | None = None
        self._asked = False  # for a turn; a request is never withdrawn, so it cannot race with a grant
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def call(self, command: Callable[[], None]) -> None:
        """Runs `command` between two steps."""
        self._commands.put(command)

    def grant_turn(self, seconds: float) -> None:
        self.call(lambda: setattr(self, "_turn_ends", time.monotonic() + seconds))

    def stop(self) -> None:
        self._commands.put(None)

    def _run(self) -> None:
        try:
            delivered_at = 0.0
            while self._obey():
                self.step_began = began = time.monotonic()
                self._held += self._engine.step()
                self.load, self.step_began, now = self._engine.load(), None, time.monotonic()
                next_step_ends = now + (now - began)
                if not (
                    self._held and _can_wait(self._held) and next_step_ends < delivered_at + _hold_seconds(self.load)
                ):
                    self._flush()
                    delivered_at = now
        except Exception as error:
            self._crashed(error)

    def _flush(self) -> None:
        if self._held or self.load != self._delivered_load:
            self._deliver(self._held, self.load)
            self._held, self._delivered_load = [], self.load

    def _obey(self) -> bool:
        """Applies the queued commands, and sleeps until there is both work and a turn. False means stop."""
        while not self._commands.empty() or not self._may_step():
            self._flush()  # the next step may be far off, or long
            if (command := self._commands.get()) is None:
                return False
            command()
            self.load = self._engine.load()
        return True

    def _may_step(self) -> bool:
        has_work, ends = not self._engine.idle, self._turn_ends
        if ends is not None and (ends == math.inf or (has_work and time.monotonic() < ends)):
            return has_work
        if ends is not None or (has_work and not self._asked):
            self._turn_ends, self._asked = None, has_work
            self._yield_turn(has_work)
        return False


def _hold_seconds(load: Load) -> float:
    if len(load.running) >= _CROWD:
        return _CROWD_HOLD_SECONDS
    under_way = all(computed >= len(job.prompt.tokens) + _OPENING_TOKENS for job, computed in load.running.items())
    return _HOLD_SECONDS if under_way else 0


def _can_wait(updates: Updates) -> bool:
    return all(
        isinstance(update, Token) and not (job.due or job.token_seconds or job.priority) for job, update in updates
    )
