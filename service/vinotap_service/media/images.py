"""Has a helper cut images into tiles, and remembers the result by content."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from cachetools import LRUCache
from numpy.typing import NDArray

from vinotap_service.chat.messages import Picture
from vinotap_service.chat.tokenizer import TooManyTokensError
from vinotap_service.media.documents.processor import DocumentProcessor
from vinotap_service.media.tiling import CutPicture, PictureCutter, Zoom
from vinotap_service.processes.helpers import Remote
from vinotap_service.processes.threads import on_thread

# Gives the text that stands for an image, where the tiler cannot: on the fallback engine, only the worker knows it.
Expand = Callable[[NDArray[Any]], Awaitable[str]]


class ImageProcessor:
    def __init__(
        self, cutter: Remote[PictureCutter], documents: DocumentProcessor, cache_bytes: int, expand: Expand | None
    ) -> None:
        self.cutter = cutter
        self._documents = documents
        self._expand = expand
        self._cache: LRUCache[object, CutPicture] = LRUCache(cache_bytes, _size_of)

    async def cut(self, pictures: list[Picture], max_length: int, tenant: str, taken: int = 0) -> list[CutPicture]:
        """`taken` tokens of `max_length` are known to go to text."""
        if not pictures:
            return []
        keys = await on_thread(lambda: [_key_of(picture, tenant) for picture in pictures])
        cuts = {key: cut for key in keys if (cut := self._cache.get(key))}
        # The headers alone can refuse a request, before any image is decoded.
        tokens = taken + sum(tile.length for key in keys if key in cuts for tile in cuts[key].tiles)
        if unknown := [(key, picture) for key, picture in zip(keys, pictures, strict=True) if key not in cuts]:
            headers = [replace(picture, source=b"") if picture.page else picture for _, picture in unknown]
            tokens += await self.cutter.call(PictureCutter.count_tokens, headers)
        if tokens > max_length:
            raise TooManyTokensError(tokens, exact=False)
        missing = dict(unknown)
        async with aclosing(self._documents.render(list(missing.values()))) as images:
            for key in missing:
                cut = await self.cutter.call(PictureCutter.cut, await anext(images))
                if self._expand and not cut.text:
                    cut = replace(cut, text=await self._expand(cut.tiles[0].pixels))
                cuts[key] = self._remember(key, cut)
        return [cuts[key] for key in keys]

    async def cut_zoomed(self, picture: Picture, zoom: Zoom, tenant: str) -> CutPicture:
        key = await on_thread(_key_of, picture, tenant), zoom.edge
        if cut := self._cache.get(key):
            return cut
        [image] = [one async for one in self._documents.render([picture])]
        return self._remember(key, await self.cutter.call(PictureCutter.cut, image, zoom))

    def _remember(self, key: object, cut: CutPicture) -> CutPicture:
        if _size_of(cut) <= self._cache.maxsize:
            self._cache[key] = cut
        return cut


def _key_of(picture: Picture, tenant: str) -> object:
    return picture.page or hashlib.sha256(picture.data).digest(), picture.detail, tenant


def _size_of(cut: CutPicture) -> int:
    return sum(tile.pixels.nbytes for tile in cut.tiles)
