"""Has a helper cut images into tiles, and remembers the result by content."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from cachetools import LRUCache
from numpy.typing import NDArray

from vinotap_service.chat.messages import Picture
from vinotap_service.chat.tokenizer import TooManyTokensError
from vinotap_service.media.tiling import CutPicture, PictureCutter, Zoom
from vinotap_service.processes.helpers import Remote

# Gives the text that stands for an image, where the tiler cannot: on the fallback engine, only the worker knows it.
Expand = Callable[[NDArray[Any]], Awaitable[str]]


class ImageProcessor:
    def __init__(self, cutter: Remote[PictureCutter], cache_bytes: int, expand: Expand | None) -> None:
        self.cutter = cutter
        self._expand = expand
        self._cache: LRUCache[object, CutPicture] = LRUCache(cache_bytes, _size_of)

    async def cut(self, pictures: list[Picture], max_length: int, tenant: str) -> list[CutPicture]:
        if not pictures:
            return []
        keys = await asyncio.to_thread(lambda: [_key_of(picture, tenant) for picture in pictures])
        cuts = {key: cut for key in keys if (cut := self._cache.get(key))}
        # The headers alone can refuse a request, before any image is decoded.
        tokens = sum(tile.length for key in keys if key in cuts for tile in cuts[key].tiles)
        if unknown := [picture for picture, key in zip(pictures, keys, strict=True) if key not in cuts]:
            tokens += await self.cutter.call(PictureCutter.count_tokens, unknown)
        if tokens > max_length:
            raise TooManyTokensError(tokens, exact=False)
        for picture, key in zip(pictures, keys, strict=True):
            if key not in cuts:
                cut = await self.cutter.call(PictureCutter.cut, picture)
                if self._expand and not cut.text:
                    cut = replace(cut, text=await self._expand(cut.tiles[0].pixels))
                cuts[key] = self._remember(key, cut)
        return [cuts[key] for key in keys]

    async def cut_zoomed(self, picture: Picture, zoom: Zoom, tenant: str) -> CutPicture:
        key = await asyncio.to_thread(_key_of, picture, tenant), zoom.edge
        return self._cache.get(key) or self._remember(key, await self.cutter.call(PictureCutter.cut, picture, zoom))

    def _remember(self, key: object, cut: CutPicture) -> CutPicture:
        if _size_of(cut) <= self._cache.maxsize:
            self._cache[key] = cut
        return cut


def _key_of(picture: Picture, tenant: str) -> object:
    return hashlib.sha256(picture.data).digest(), picture.detail, tenant


def _size_of(cut: CutPicture) -> int:
    return sum(tile.pixels.nbytes for tile in cut.tiles)
