"""What a worker needs of an engine, whatever its task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from vinotap_service.engine.job import Update

Updates = list[tuple[Any, Update]]  # each with its job


@dataclass(frozen=True, slots=True)
class Load:
    running: Mapping[Any, int] = field(default_factory=dict)  # each job with its number of computed tokens
    blocks_used: int = 0
    blocks_total: int = 0
    preemptions: int = 0


class Stepper(Protocol):
    """It is used from one thread. A step must be short: other models' turns and cancellations wait for its end."""

    @property
    def idle(self) -> bool:
        """Whether no job could use a step."""

    def load(self) -> Load: ...

    def submit(self, job: Any) -> None: ...

    def cancel(self, job: Any) -> None:
        """Drops the job, if it still has it."""

    def set_paused(self, job: Any, paused: bool) -> None:
        """A job is paused while its reader is far behind."""

    def step(self) -> Updates:
        """A job's updates begin with Started, and end with Finished or Failed. An exception ends the worker."""
