"""What all cache groups have in common: a spec, and a block table for each sequence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from vinotap_service.engine.cache.pool import BlockPool

NO_BLOCK = -1  # in a table, for a block that the sequence no longer needs


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks in one group. Entry i covers the sequence's ith block of tokens."""

    pool: BlockPool
    copy_block: Callable[[int, int], None]
    blocks: list[int] = field(default_factory=list)
    _spare: list[int] = field(default_factory=list)  # the blocks of branches, within a step

    def share(self, blocks: list[int]) -> None:
        self.blocks = blocks
        for block in blocks:
            if block != NO_BLOCK:
                self.pool.share(block)

    def can_grow(self, count: int) -> bool:
        return count - len(self.blocks) <= self.pool.free

    def grow(self, count: int) -> None:
        self.blocks += [self.pool.take() for _ in range(count - len(self.blocks))]

    def publish(self, index: int, key: bytes) -> None:
        """Called when entry `index` is full and committed."""
        self.pool.publish(self.blocks[index], key)

    def branch(self, count: int, index: int, partial: bool) -> list[list[int]]:
        """Returns `count` tables that differ in entry `index`. The first is this one."""
        self._spare = [self.pool.take() for _ in range(count - 1)]
        for block in self._spare if partial else ():
            self.copy_block(self.blocks[index], block)
        return [self.blocks, *([*self.blocks[:index], block] for block in self._spare)]

    def adopt(self, branch: int, index: int) -> None:
        if branch:
            self.blocks[index], self._spare[branch - 1] = self._spare[branch - 1], self.blocks[index]
        while self._spare:
            self.pool.release(self._spare.pop())

    def release(self) -> None:
        # Tail first, so that the blocks most likely to be shared are evicted last.
        for block in reversed(self.blocks + self._spare):
            if block != NO_BLOCK:
                self.pool.release(block)
        self.blocks, self._spare = [], []


@dataclass(frozen=True)
class CacheSpec(ABC):
    """What one kind of layer keeps. A kind that allocates or frees in its own way subclasses the table too."""

    block_count: int
    table_class = BlockTable

    @abstractmethod
    def first_needed(self, length: int) -> int:
        """The first position that must be cached to go on after `length` tokens. It never falls as `length` grows."""
