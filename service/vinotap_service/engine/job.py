"""What the engine is asked to do, and what it reports back."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from vinotap_service.engine.guide import Guidance
from vinotap_service.engine.logprobs import Score
from vinotap_service.engine.sampling import Sampling

Finish = Literal["stop", "length"]

BULK = -1  # the priority of long work that nobody watches. Its model gets a smaller share of the cores.


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """A part of an image that is encoded at once, and whose embeddings take the place of `length` tokens."""

    key: bytes  # a hash of all that the encoder is given
    length: int
    pixels: NDArray[Any]
    indivisible: bool = False  # its tokens attend to each other both ways, so they must share a step


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    tiles: tuple[tuple[int, Tile], ...] = ()  # each with the position of its first token, in order

    def tiles_in(self, start: int, end: int) -> list[tuple[int, Tile]]:
        return [(at, tile) for at, tile in self.tiles if at < end and at + tile.length > start]

    def span_split_at(self, position: int) -> range | None:
        """The indivisible span that a cut before `position` would split, if any."""
        for at, tile in self.tiles:
            if tile.indivisible and at < position < at + tile.length:
                return range(at, at + tile.length)
        return None


class DecodingParams(Protocol):
    """A frozen record, whose type selects a decoding strategy."""

    @property
    def rows_per_token(self) -> int: ...


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class BaseJob:
    """What the jobs of all tasks have. Times are those of time.monotonic()."""

    priority: int = 0  # higher goes first; see BULK
    request_id: str = ""
    tenant: str = ""  # tenants get fair shares of an engine
    queue_by: float = math.inf  # a deadline that only orders the queue
    due: float | None = None  # a deadline for the reply; other work is held back to meet it
    token_seconds: float | None = None  # a latency target for each token


@dataclass(frozen=True, slots=True, eq=False)
class Job(BaseJob):
    """One prompt and its choices. The prompt plus `max_tokens` must fit the cache."""

    prompt: Prompt
    sampling: Sampling
    max_tokens: int
    choices: int = 1
    end_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None: tokens are not scored
    score_prompt: bool = False
    guidance: Guidance | None = None
    prediction: list[int] = field(default_factory=list)  # what the caller expects, for speculation
    cache_scope: bytes = b""  # jobs share cached blocks and tiles only within one scope
    decoding: DecodingParams | None = None  # selects the decoding strategy; None is the default one
    variant: str = ""  # which variant of the model runs it; "" is the base model
    expected_tokens: int = 0  # the expected length of the reply, for pacing it towards `due`


@dataclass(frozen=True, slots=True)
class Started:
    """The job's first step is about to run."""

    cached_tokens: int
    at: float  # time.monotonic()


@dataclass(frozen=True, slots=True)
class Progress:
    """A step has been computed for the job, and gave no token."""


@dataclass(frozen=True, slots=True)
class PromptDone:
    """Comes once, before any token. `scores` are those of the prompt's tokens from the second on, if asked for."""

    scores: list[Score]


@dataclass(frozen=True, slots=True)
class Token:
    choice: int
    id: int
    score: Score | None
    at: float  # time.monotonic(), equal for all tokens of a step


@dataclass(frozen=True, slots=True)
class Output:
    """A piece of the result of a task other than generation."""

    value: Any


@dataclass(frozen=True, slots=True)
class Finished:
    choice: int = 0
    reason: Finish = "stop"


@dataclass(frozen=True, slots=True)
class Failed:
    """The whole job has been dropped."""

    cause: Exception


Update = Started | Progress | PromptDone | Token | Output | Finished | Failed
