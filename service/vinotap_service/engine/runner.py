"""What the engine needs of a model."""

from dataclasses import dataclass, field
from typing import Protocol

from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats

MAX_DRAFT_ROWS = 24  # drafted tokens in one step


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's share of a step."""

    tokens: list[int]
    start: int  # the position of the first token; all before it are in the cache
    tables: list[list[int]]  # a block table for each cache group, which may reach past these tokens
    logit_rows: int  # how many of the last tokens need logits
    # Image embeddings, [rows, hidden], each replacing the tokens from an offset into `tokens`.
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)
    drafted: int = 0  # how many of the last tokens are a draft
    variant: str = ""  # the same for all chunks of a step
    tiles: tuple[tuple[int, Tile], ...] = ()  # all of the prompt's, for models whose positions depend on them


class Runner(Protocol):
    block_size: int
    cache_groups: list[CacheSpec]  # the first is the attention layers'
    repeatable: bool  # whether a step that failed halfway leaves the cache fit to run it again

    def run(self, chunks: list[Chunk]) -> Floats:
        """Writes the chunks to the cache and returns their logits, [rows, vocabulary], valid until the next run."""

    def keep(self, chunk: Chunk, count: int) -> None:
        """Must follow the run of a chunk with a draft: only its first `count` tokens were accepted."""

    def encode(self, tile: Tile) -> Floats:
        """Returns [tile.length, hidden]."""

    def copy_block(self, group: int, source: int, target: int) -> None: ...


def tables_for(runner: Runner, blocks: list[int]) -> list[list[int]]:
    """The same blocks in every cache group, for running a model without an engine."""
    return [blocks] * len(runner.cache_groups)
