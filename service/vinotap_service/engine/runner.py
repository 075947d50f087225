"""What the engine needs of a model."""

from dataclasses import dataclass, field
from typing import Protocol

from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats

MAX_DRAFT_ROWS = 24  # drafted tokens in one step


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's share of a step."""

    tokens: list[int]
    start: int  # the position of the first token; all before it are in the cache
    tables: list[list[int]]  # for each cache group; attention's may reach past these tokens
    logit_rows: int  # how many of the last tokens need logits
    # Image embeddings, [rows, hidden], each replacing the tokens from an offset into `tokens`.
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)
    drafted: int = 0  # how many of the last tokens are a draft
    variant: str = ""  # the same for all chunks of a step
    tiles: tuple[tuple[int, Tile], ...] = ()  # all of the prompt's, for models whose positions depend on them
    long_context: bool = False  # the whole sequence is longer than the runner's `short_context`


class Runner(Protocol):
    block_size: int
    cache_groups: list[CacheSpec]  # attention's come first
    short_context: int  # with LongRoPE, a sequence that grows past this length must be computed again
    repeatable: bool  # whether a step that failed halfway leaves the cache fit to run it again

    def run(self, chunks: list[Chunk]) -> Floats:
        """Writes the chunks to the cache and returns their logits, [rows, vocabulary], valid until the next run."""

    def encode(self, tile: Tile) -> Floats:
        """Returns [tile.length, hidden]."""

    def copy_block(self, group: int, source: int, target: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Draft:
    """A small model that guesses for a large one. Its logits may cover only the first tokens of the vocabulary."""

    runner: Runner
    context: int
    known_tokens: int  # how many it can read
    target_vocabulary: int  # the width of the large model's logits


def tables_for(runner: Runner, blocks: list[int]) -> list[list[int]]:
    """For running a model without an engine: the same blocks in every group, with recurrent state in the first."""
    return [[blocks[0]] * 2 if isinstance(spec, RecurrentSpec) else blocks for spec in runner.cache_groups]
