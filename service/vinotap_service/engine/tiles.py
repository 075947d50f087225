"""Encoded image tiles, cached by content."""

import threading
import time
from collections.abc import Callable

from cachetools import LRUCache

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.pacing import Costs


class TileCache:
    def __init__(self, encode: Callable[[Tile], Floats], max_bytes: int, costs: Costs | None) -> None:
        self._encode = encode
        self._costs = costs
        self._embeddings = LRUCache[tuple[bytes, bytes], Floats](max_bytes, lambda rows: rows.nbytes)
        # The latest tile that is too large for the cache, since its prefill may take several steps.
        self._oversized: dict[tuple[bytes, bytes], Floats] = {}
        self._lock = threading.Lock()  # `holds` is called from other threads, and a lookup reorders the cache

    def holds(self, scope: bytes, tile: Tile) -> bool:
        return self._get((scope, tile.key)) is not None

    def embeddings(self, scope: bytes, tile: Tile) -> Floats:
        """Encodes the tile unless it is cached."""
        if (rows := self._get(key := (scope, tile.key))) is None:
            began, rows = time.monotonic(), self._encode(tile)
            if self._costs:
                self._costs.observe_picture(tile.length, time.monotonic() - began)
            with self._lock:
                if rows.nbytes > self._embeddings.maxsize:
                    self._oversized = {key: rows}
                else:
                    self._embeddings[key] = rows
        return rows

    def _get(self, key: tuple[bytes, bytes]) -> Floats | None:
        with self._lock:
            return self._embeddings.get(key, self._oversized.get(key))
