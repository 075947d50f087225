"""Cuts image files into the tiles that a model's vision encoder takes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray
from PIL import Image

from vinotap_service.chat.messages import Detail, Picture
from vinotap_service.engine.job import Tile
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.decoding import decode_picture, open_picture
from vinotap_service.processes.helpers import JOB_BYTES

_LONGEST_SIDE = 1_000_000  # as in libpng. Scaling takes 48 bytes for each pixel of a side, however thin the picture.
_BYTES_PER_PIXEL = 24  # while a transparent picture with a colour profile is put on white


def decoding_bytes(max_megapixels: float) -> int:
    """The memory that the largest picture may take."""
    return max(JOB_BYTES, int(_BYTES_PER_PIXEL * 1e6 * min(max_megapixels, 1e9)))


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
class Zoom:
    """A layout with more tiles than automatic detail gives a picture of that size, for the sake of its small print."""

    edge: int  # what the picture's longer side is scaled to
    text: str  # that of the Layout, so that its tokens can be counted before any tile is cut


@runtime_checkable
class ZoomingTiler(Tiler, Protocol):
    """`count_tokens` leaves zooms out, which is safe since a request gets one only if it has room to spare."""

    def zoom_for(self, image: Image.Image) -> Zoom | None:
        """The smallest zoom that makes the picture's print legible, or None if it needs none."""

    def lay_out_zoomed(self, image: Image.Image, zoom: Zoom) -> Layout: ...


@dataclass(frozen=True, slots=True)
class CutPicture:
    text: str
    tiles: list[Tile]
    zoom: Zoom | None = None  # would show the picture's small print better than these tiles do


class PictureCutter:
    """Runs in a helper process, since a decoder cannot be interrupted."""

    def __init__(self, new_tiler: Callable[[], Tiler], max_megapixels: float) -> None:
        Image.init()  # imports the decoders, once for all the helpers that are forked with it
        self._tiler = new_tiler()
        self._max_megapixels = max_megapixels

    def count_tokens(self, pictures: list[Picture]) -> int:
        """From the files' headers alone."""
        sizes = ((one.page or self._open(one)).size for one in pictures)
        return sum(self._tiler.count_tokens(*size, one.detail) for size, one in zip(sizes, pictures, strict=True))

    def cut(self, picture: Picture, zoom: Zoom | None = None) -> CutPicture:
        """`zoom` is the one that an earlier cut of the picture suggested."""
        tiler, image = self._tiler, decode_picture(self._open(picture), picture.field)
        if picture.detail != "auto" or not isinstance(tiler, ZoomingTiler):
            layout, suggested = tiler.lay_out(image, picture.detail), None
        elif zoom:
            layout, suggested = tiler.lay_out_zoomed(image, zoom), None
        else:
            layout, suggested = tiler.lay_out(image, "auto"), tiler.zoom_for(image)
        tiles = [Tile(_key_of(pixels), length, pixels, tiler.indivisible) for pixels, length in layout.tiles]
        return CutPicture(layout.text, tiles, suggested)

    def _open(self, picture: Picture) -> Image.Image:
        image = open_picture(picture.data, picture.field, self._max_megapixels)
        if max(image.size) > _LONGEST_SIDE:
            message = f"{picture.field} is {image.width}x{image.height} pixels, and a side may have {_LONGEST_SIDE:,}."
            raise RequestError(Reason.INVALID_IMAGE, message, picture.field)
        return image


def _key_of(pixels: NDArray[Any]) -> bytes:
    """The encoder sees nothing but these pixels, so they cover the picture's content and its processing."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
