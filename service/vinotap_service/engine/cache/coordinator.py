"""Keeps one sequence's block tables in step across all cache groups."""

import hashlib
from array import array
from functools import partial

from vinotap_service.engine.cache.group import NO_BLOCK
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.job import Job
from vinotap_service.engine.runner import Runner


class SequenceCache:
    """A sequence's block tables, and how many of its tokens they hold. `pools` has one for each of the runner's groups.

    A write at a block's first position zeroes the rest of it. So only full, committed blocks are ever shared, and
    computing resumes only where the shared blocks end.
    """

    def __init__(self, runner: Runner, pools: list[BlockPool], job: Job, tokens: list[int]) -> None:
        self.computed = 0
        self._specs, self._size = runner.cache_groups, runner.block_size
        self.tables = [
            spec.table_class(pools[group], partial(runner.copy_block, group)) for group, spec in enumerate(self._specs)
        ]
        self._reserved = 0  # tokens that all tables are known to have room for
        self._prompt = job.prompt
        self._tokens = tokens  # the sequence's own list, which only grows
        self._keys = [hashlib.sha256(repr((job.variant, job.cache_scope)).encode()).digest()]  # then one for each block

    def longest_hit(self, limit: int) -> int:
        """The longest cached prefix, of at most `limit` tokens, from which every group can resume."""
        lengths = list(range(self._size, limit + 1, self._size))
        for spec, table in zip(self._specs, self.tables, strict=True):
            hits, last_miss = set[int](), -1
            for index in range(max(lengths, default=0) // self._size):
                if table.pool.find(self._key(index)) is None:
                    last_miss = index
                if last_miss < spec.first_needed(length := (index + 1) * self._size) // self._size:
                    hits.add(length)
                elif last_miss >= spec.first_needed(lengths[-1]) // self._size:
                    break  # every longer prefix needs the missing block too
            lengths = [length for length in lengths if length in hits]
        return next((length for length in reversed(lengths) if not self._prompt.span_split_at(length)), 0)

    def resume(self, limit: int) -> None:
        """Takes the longest hit. The tables must be empty."""
        self.computed = self.longest_hit(limit)
        for table in self.tables:
            found = map(table.pool.find, self._keys[1 : 1 + self.computed // self._size])
            table.share([NO_BLOCK if block is None else block for block in found])

    def reserve(self, length: int) -> bool:
        """Makes room for `length` tokens in every group, or changes nothing and returns False."""
        if length > self._reserved:
            count = -(-length // self._size)
            if not all(table.can_grow(count) for table in self.tables):
                return False
            for table in self.tables:
                table.grow(count)
            self._reserved = count * self._size
        return True

    def commit(self, count: int) -> None:
        """Accepts `count` more computed tokens, and offers the blocks that they fill to the prefix cache."""
        for index in range(self.computed // self._size, (self.computed + count) // self._size):
            for table in self.tables:
                table.publish(index, self._key(index))
        self.computed += count

    def fork(self, child: "SequenceCache") -> bool:
        """Gives an empty `child` with the same tokens this state, or returns False if a group has no free block."""
        full, rest = divmod(self.computed, self._size)
        if rest and not all(table.pool.free for table in self.tables):
            return False
        child._keys, child.computed = self._keys[: full + 1], self.computed
        for own, theirs in zip(self.tables, child.tables, strict=True):
            theirs.share(own.blocks[:full])
            if rest:
                theirs.grow(full + 1)
                own.copy_block(own.blocks[full], theirs.blocks[full])
        return True

    def branch(self, count: int) -> list[list[list[int]]]:
        """Each group's table for up to `count` next tokens, as free blocks allow. `adopt` one after the step."""
        full, rest = divmod(self.computed, self._size)
        count = min(count, *(1 + table.pool.free for table in self.tables))
        return list(map(list, zip(*(table.branch(count, full, rest > 0) for table in self.tables), strict=True)))

    def adopt(self, branch: int) -> None:
        for table in self.tables:
            table.adopt(branch, self.computed // self._size)

    def release(self) -> None:
        for table in self.tables:
            table.release()
        self.computed = self._reserved = 0

    def _key(self, index: int) -> bytes:
        """Covers all that shaped a block: the variant, the scope, and every token and tile up to its end."""
        while len(self._keys) <= index + 1:
            end = len(self._keys) * self._size
            start = end - self._size
            digest = hashlib.sha256(self._keys[-1] + array("i", self._tokens[start:end]).tobytes())
            for at, tile in self._prompt.tiles_in(start, end):
                digest.update(at.to_bytes(4) + tile.key)
            self._keys.append(digest.digest())
        return self._keys[index + 1]
