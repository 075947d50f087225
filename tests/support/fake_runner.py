"""A runner for testing scheduler logic. Its logits depend on what its blocks hold, so corruption shows."""

import zlib

import numpy as np

from vinotap_service.engine.cache.full_attention import FullAttentionSpec
from vinotap_service.engine.cache.recurrent import RecurrentSpec

VOCABULARY = 16


def logits_after(cells):
    return np.random.default_rng(zlib.crc32(repr(cells).encode())).normal(size=VOCABULARY).astype(np.float32)


class FakeRunner:
    repeatable = True

    def __init__(self, block_count, block_size=4):
        self.block_count, self.block_size = block_count, block_size
        self.cache_groups = [FullAttentionSpec(block_count)]
        self.cache = [[None] * block_size for _ in range(block_count)]
        self.steps = []
        self.encoded = []

    def run(self, chunks):
        self.steps.append(chunks)
        for chunk in chunks:
            cells = list(chunk.tokens)
            for offset, rows in chunk.embeddings:
                cells[offset : offset + len(rows)] = rows[:, 0].tolist()
            for position, cell in enumerate(cells, chunk.start):
                block, offset = chunk.tables[0][position // self.block_size], position % self.block_size
                if offset == 0:  # as OpenVINO does
                    self.cache[block] = [None] * self.block_size
                self.cache[block][offset] = cell
        rows = []
        for chunk in chunks:
            cells, end = (
                [cell for block in chunk.tables[0] for cell in self.cache[block]],
                chunk.start + len(chunk.tokens),
            )
            rows += [logits_after(cells[: position + 1]) for position in range(end - chunk.logit_rows, end)]
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def keep(self, chunk, count):
        assert 1 <= count <= len(chunk.tokens)

    def encode(self, tile):
        self.encoded.append(tile)
        return embeddings_of(tile)

    def copy_block(self, group, source, target):
        self.cache[target] = list(self.cache[source])


class HybridRunner(FakeRunner):
    """Also has recurrent layers, in a pool of another size. A state is all the tokens so far, so a wrong one shows."""

    def __init__(self, block_count, state_count):
        super().__init__(block_count)
        self.cache_groups.append(RecurrentSpec(state_count))
        self.states = {}

    def run(self, chunks):
        for chunk in chunks:
            state = self.states[chunk.tables[1][(chunk.start - 1) // self.block_size]] if chunk.start else []
            assert state == [cell for block in chunk.tables[0] for cell in self.cache[block]][: chunk.start]
        logits = super().run(chunks)
        for chunk in chunks:
            if not chunk.drafted:
                self.keep(chunk, len(chunk.tokens))
        return logits

    def keep(self, chunk, count):
        super().keep(chunk, count)
        cells = [cell for block in chunk.tables[0] for cell in self.cache[block]]
        for position in range(chunk.start, chunk.start + count):
            self.states[chunk.tables[1][position // self.block_size]] = cells[: position + 1]

    def copy_block(self, group, source, target):
        store = self.states if group else self.cache
        store[target] = list(store[source])


def embeddings_of(tile):
    return (1000 * tile.key[0] + np.arange(tile.length, dtype=np.float32))[:, None]
