"""Encoded picture tiles, cached by content."""

import time
from collections.abc import Callable

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.pacing import Costs
from vinotap_service.lru import SizedCache


class TileCache:
    def __init__(self, encode: Callable[[Tile], Floats], max_bytes: int, costs: Costs | None) -> None:
        self._encode = encode
        self._costs = costs
        self._embeddings: SizedCache[tuple[bytes, bytes], Floats] = SizedCache(max_bytes)

    def holds(self, scope: bytes, tile: Tile) -> bool:
        return self._embeddings.get((scope, tile.key)) is not None

    def embeddings(self, scope: bytes, tile: Tile) -> Floats:
        """Encodes the tile unless it is cached."""
        rows = self._embeddings.get((scope, tile.key))
        if rows is None:
            began, rows = time.monotonic(), self._encode(tile)
            if self._costs:
                self._costs.observe_picture(tile.length, time.monotonic() - began)
            self._embeddings.put((scope, tile.key), rows, rows.nbytes)
        return rows
