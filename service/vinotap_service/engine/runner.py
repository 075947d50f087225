"""What the engine needs of a model."""

from dataclasses import dataclass, field
from typing import Protocol

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's share of a step."""

    tokens: list[int]
    start: int  # the position of the first token; all before it are in the cache
    blocks: list[int]  # the sequence's block table, which may reach past these tokens
    logit_rows: int  # how many of the last tokens need logits
    # Picture embeddings, [rows, hidden], each replacing the tokens from an offset into `tokens`.
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)
    drafted: int = 0  # how many of the last tokens are guesses
    variant: str = ""  # the same for all chunks of a step


class Runner(Protocol):
    block_size: int
    block_count: int
    repeatable: bool  # whether a step that failed halfway leaves the cache fit to run it again

    def run(self, chunks: list[Chunk]) -> Floats:
        """Writes the chunks to the cache and returns their logits, [rows, vocabulary], valid until the next run."""

    def keep(self, chunk: Chunk, count: int) -> None:
        """Must follow the run of a chunk with guesses: only its first `count` tokens stand."""

    def encode(self, tile: Tile) -> Floats:
        """Returns [tile.length, hidden]."""

    def copy_block(self, source: int, target: int) -> None: ...
