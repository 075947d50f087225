"""Cuts picture files into tiles, and remembers the result by content."""

import hashlib
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray
from PIL import Image

from vinotap_service.chat.messages import Detail, Picture
from vinotap_service.engine.job import Tile
from vinotap_service.lru import SizedCache
from vinotap_service.media.decoding import decode_picture, open_picture


@dataclass(frozen=True, slots=True)
class Layout:
    """How a model family shows one picture."""

    text: str  # takes the marker's place, and holds the placeholder token once for each of the tiles' positions
    tiles: list[tuple[NDArray[Any], int]]  # the pixels of each, and how many positions it takes


class Tiler(Protocol):
    """The part of a model family that prepares pictures. It is called from several threads."""

    marker: str  # what the chat template writes for a picture
    placeholder: int  # the token that stands where a tile's embeddings go
    indivisible: bool

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        """The positions that a picture's tiles will take, without decoding it."""

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout: ...


@dataclass(frozen=True, slots=True)
class CutPicture:
    text: str
    tiles: list[Tile]


class PictureCutter:
    def __init__(self, tiler: Tiler, max_megapixels: float, cache_bytes: int) -> None:
        self.tiler = tiler
        self._max_megapixels = max_megapixels
        self._cache: SizedCache[bytes, CutPicture] = SizedCache(cache_bytes)

    def count_tokens(self, picture: Picture, data: bytes) -> int:
        image = open_picture(data, picture.field, self._max_megapixels)
        return self.tiler.count_tokens(image.width, image.height, picture.detail)

    def cut(self, picture: Picture, data: bytes, tenant: str = "") -> CutPicture:
        key = hashlib.sha256(data).digest() + f"{picture.detail} {tenant}".encode()
        if cut := self._cache.get(key):
            return cut
        image = decode_picture(open_picture(data, picture.field, self._max_megapixels), picture.field)
        layout = self.tiler.lay_out(image, picture.detail)
        tiles = [Tile(_key_of(pixels), length, pixels, self.tiler.indivisible) for pixels, length in layout.tiles]
        cut = CutPicture(layout.text, tiles)
        self._cache.put(key, cut, sum(tile.pixels.nbytes for tile in tiles))
        return cut


def _key_of(pixels: NDArray[Any]) -> bytes:
    """The encoder sees nothing but these pixels, so they cover the picture's content and its processing."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
