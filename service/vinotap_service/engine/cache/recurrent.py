"""Recurrent layers: a block holds a checkpoint of the state after its last computed token."""

from vinotap_service.engine.cache.group import CacheSpec


class RecurrentSpec(CacheSpec):
    def first_needed(self, length: int) -> int:
        return length - 1
