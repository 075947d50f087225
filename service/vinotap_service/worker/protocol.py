"""The messages between the service and a worker. All are plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vinotap_service.budgets.costs import CostModel
from vinotap_service.chat.grammar import GrammarCompiler
from vinotap_service.config.schema import ModelSettings
from vinotap_service.engine.job import BaseJob, Update
from vinotap_service.models.capabilities import ModelFacts
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task

# What a job still needs: how many of its tokens are computed, and how many image tokens are yet to be encoded.
Progress = tuple[int, int]


class Load(NamedTuple):
    """The first message. It is answered by lines of progress, and then by Ready or an error."""

    settings: ModelSettings
    task: Task
    folder: ModelFolder
    variants: dict[str, Path]  # each variant's IR, by its name
    adapters: dict[str, Path]  # each adapter's folder, by its name


class Ready(NamedTuple):
    facts: ModelFacts
    costs: CostModel


class UseVocabulary(NamedTuple):
    """Comes before any job. The compiler takes a second to build, so that waits for the first grammar."""

    token_bytes: list[bytes]
    build_compiler: Callable[[], GrammarCompiler]


class Submit(NamedTuple):
    id: int
    job: BaseJob


class Cancel(NamedTuple):
    id: int
    choice: int | None = None  # None: the whole job


class Pause(NamedTuple):
    id: int
    paused: bool


class GrantTurn(NamedTuple):
    """Lets the worker run steps for this long. A turn without end lasts until another GrantTurn cuts it short."""

    seconds: float


class YieldTurn(NamedTuple):
    """The worker holds no turn: its own has ended, or it has new work and needs one."""

    has_work: bool


class Call(NamedTuple):
    """A call of one of the Worker's methods. It is answered even during a step."""

    id: int
    method: str
    arguments: tuple[Any, ...]


class Answer(NamedTuple):
    id: int
    value: Any  # or an error


class Step(NamedTuple):
    updates: list[tuple[int, Update]]  # by the job's id
    running: list[int]
    blocks_used: int
    preemptions: int


@dataclass(frozen=True)
class Outlook:
    """What a forecast needs from the engine."""

    costs: CostModel
    candidates: list[Progress]  # of the jobs that were asked about
    admitted: dict[int, Progress]  # by the job's id
