"""Cuts image files into the tiles that a model's vision encoder takes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray
from PIL import Image

from vinotap_service.chat.messages import Detail, Picture
from vinotap_service.engine.job import Tile
from vinotap_service.media.decoding import decode_picture, open_picture


@dataclass(frozen=True, slots=True)
class Layout:
    """How a model family shows one picture."""

    text: str  # takes the marker's place, and holds the placeholder token once for each of the tiles' positions
    tiles: list[tuple[NDArray[Any], int]]  # the pixels of each, and how many positions it takes


class Tiler(Protocol):
    """The part of a model family that prepares images."""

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
    """Runs in a helper process, since a decoder cannot be interrupted."""

    def __init__(self, new_tiler: Callable[[], Tiler], max_megapixels: float) -> None:
        self._tiler = new_tiler()
        self._max_megapixels = max_megapixels

    def count_tokens(self, pictures: list[Picture]) -> int:
        """From the files' headers alone."""
        return sum(self._tiler.count_tokens(*self._open(picture).size, picture.detail) for picture in pictures)

    def cut(self, picture: Picture) -> CutPicture:
        layout = self._tiler.lay_out(decode_picture(self._open(picture), picture.field), picture.detail)
        tiles = [Tile(_key_of(pixels), length, pixels, self._tiler.indivisible) for pixels, length in layout.tiles]
        return CutPicture(layout.text, tiles)

    def _open(self, picture: Picture) -> Image.Image:
        return open_picture(picture.data, picture.field, self._max_megapixels)


def _key_of(pixels: NDArray[Any]) -> bytes:
    """The encoder sees nothing but these pixels, so they cover the picture's content and its processing."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
