"""The cached state of one sequence."""

import hashlib
from array import array
from collections.abc import Callable

from vinotap_service.engine.blocks import BlockPool
from vinotap_service.engine.job import Job


class SequenceState:
    """A sequence's blocks, and how many of its tokens they hold.

    A write at a block's first position zeroes the rest of it. So only full, committed blocks are ever shared, and
    computing resumes only where the shared blocks end.
    """

    def __init__(self, pool: BlockPool, job: Job, tokens: list[int]) -> None:
        self.blocks: list[int] = []
        self.computed = 0
        self._spare: list[int] = []  # the blocks of branches, within a step
        self._pool = pool
        self._prompt = job.prompt
        self._tokens = tokens  # the sequence's own list, which only grows
        self._keys = [hashlib.sha256(repr((job.variant, job.cache_scope)).encode()).digest()]

    def resume(self, limit: int) -> None:
        """Takes the longest cached prefix of at most `limit` tokens. The state must be empty."""
        self._share(self.cached_blocks(limit))
        self.computed = len(self.blocks) * self._pool.block_size

    def cached_blocks(self, limit: int) -> list[int]:
        size = self._pool.block_size
        hits: list[int] = []
        while len(hits) < limit // size and (block := self._pool.find(self._key(len(hits)))) is not None:
            hits.append(block)
        while self._prompt.span_split_at(len(hits) * size):
            hits.pop()
        return hits

    def reserve(self, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        missing = -(-length // self._pool.block_size) - len(self.blocks)
        if missing > self._pool.free:
            return False
        self.blocks += [self._pool.take() for _ in range(missing)]
        return True

    def commit(self, count: int) -> None:
        """Accepts `count` more computed tokens, and offers the blocks that they fill to the prefix cache."""
        size = self._pool.block_size
        for index in range(self.computed // size, (self.computed + count) // size):
            self._pool.publish(self.blocks[index], self._key(index))
        self.computed += count

    def fork(self, child: "SequenceState", copy_block: Callable[[int, int], None]) -> bool:
        """Gives an empty `child` with the same tokens this state, or returns False if no block is free."""
        full, rest = divmod(self.computed, self._pool.block_size)
        if rest and not self._pool.free:
            return False
        child._share(self.blocks[:full])
        child._keys = self._keys[: full + 1]
        child.computed = self.computed
        if rest:
            child.blocks.append(self._pool.take())
            copy_block(self.blocks[full], child.blocks[full])
        return True

    def branch(self, count: int, copy_block: Callable[[int, int], None]) -> list[list[int]]:
        """Block tables for up to `count` different next tokens, as free blocks allow. `adopt` one after the step."""
        full, rest = divmod(self.computed, self._pool.block_size)
        self._spare = [self._pool.take() for _ in range(min(count - 1, self._pool.free))]
        for block in self._spare if rest else ():
            copy_block(self.blocks[full], block)
        return [self.blocks, *([*self.blocks[:full], block] for block in self._spare)]

    def adopt(self, branch: int) -> None:
        if branch:
            last = self.computed // self._pool.block_size
            self.blocks[last], self._spare[branch - 1] = self._spare[branch - 1], self.blocks[last]
        while self._spare:
            self._pool.release(self._spare.pop())

    def release(self) -> None:
        self.adopt(0)
        # Tail first, so that the blocks most likely to be shared are evicted last.
        for block in reversed(self.blocks):
            self._pool.release(block)
        self.blocks, self.computed = [], 0

    def _share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._pool.share(block)
        self.blocks = blocks

    def _key(self, index: int) -> bytes:
        """Covers all that shaped a block: the variant, the scope, and every token and tile up to its end."""
        while len(self._keys) <= index + 1:
            end = len(self._keys) * self._pool.block_size
            start = end - self._pool.block_size
            digest = hashlib.sha256(self._keys[-1] + array("i", self._tokens[start:end]).tobytes())
            for at, tile in self._prompt.tiles_in(start, end):
                digest.update(at.to_bytes(4) + tile.key)
            self._keys.append(digest.digest())
        return self._keys[index + 1]
