"""Attention layers: a block holds the keys and values of its tokens. Sliding-window layers use this group too."""

from vinotap_service.engine.cache.group import CacheSpec


class FullAttentionSpec(CacheSpec):
    def first_needed(self, length: int) -> int:
        return 0
