"""The pages of a TIFF."""

import io
import struct
from collections.abc import Iterator

from PIL import ExifTags, Image, TiffImagePlugin

from vinotap_service.chat.messages import Detail
from vinotap_service.media.decoding import blaming, decode_picture, open_picture, require_megapixels
from vinotap_service.media.documents.contents import PageContents, scaled

Tag = ExifTags.Base

_MOST_PIXELS = 8e6  # more than any model looks at
_MOST_SUBFILES = 10_000  # Pillow seeks in quadratic time
_REDUCED_OR_MASK = 0b101  # of NewSubfileType
_REDUCED = 2  # in the older SubfileType
_MOST_OBLONG = 4  # beyond this, the resolutions are a mistake and not the shape of a pixel


class TiffFile:
    attachments = 0

    def __init__(self, data: bytes, field: str, max_megapixels: float) -> None:
        self._field, self._max_megapixels = field, max_megapixels
        self._image = open_picture(data, field, float("inf"))
        with blaming(field):
            # A camera's raw file has only its preview in this list.
            self._indexes = [index for index, tags in enumerate(_subfiles(data)) if _is_page(tags)] or [0]
        self.count = len(self._indexes)

    def read(self, number: int, detail: Detail) -> PageContents:
        with blaming(self._field):
            self._image.seek(index := self._indexes[number - 1])
            width, height = self._size_in_square_pixels()
        require_megapixels(self._image.size, self._field, self._max_megapixels, f" on page {number}" * (self.count > 1))
        if (self.count, index, (width, height)) == (1, 0, self._image.size):
            return PageContents(number, "picture")  # an ordinary image
        return PageContents(number, "picture", "", index, scaled(width, height, min(width * height, _MOST_PIXELS)))

    def render(self, index: int, size: tuple[int, int]) -> Image.Image:
        with blaming(self._field):
            self._image.seek(index)
        return decode_picture(self._image, self._field).resize(size, Image.Resampling.LANCZOS)

    def _size_in_square_pixels(self) -> tuple[int, int]:
        """A standard fax has 204 pixels to the inch across and 98 down."""
        tags, (width, height) = self._image.getexif(), self._image.size
        across, down = (float(tags.get(tag) or 0) for tag in (Tag.XResolution, Tag.YResolution))
        if tags.get(Tag.Orientation) in (5, 6, 7, 8):  # the size is already that of the upright page
            across, down = down, across
        if not (across > 0 and down > 0 and 1 / _MOST_OBLONG <= across / down <= _MOST_OBLONG):
            return width, height
        return round(width * max(1, down / across)), round(height * max(1, across / down))


def _subfiles(data: bytes) -> Iterator[TiffImagePlugin.ImageFileDirectory_v2]:
    """Follows the links itself, since Pillow can take the place where a file is cut off for its end."""
    order, is_big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    counter, entry, link = (f"{order}Q", 20, f"{order}Q") if is_big else (f"{order}H", 12, f"{order}I")
    header, file, seen = data[: 16 if is_big else 8], io.BytesIO(data), {0}
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    while offset not in seen:
        if len(seen) > _MOST_SUBFILES:
            raise ValueError(f"it has more than {_MOST_SUBFILES} subfiles")
        seen.add(file.seek(offset))
        try:
            [entries] = struct.unpack_from(counter, data, offset)
            [offset] = struct.unpack_from(link, data, offset + struct.calcsize(counter) + entries * entry)
        except struct.error:
            raise ValueError("it is cut off") from None
        (tags := TiffImagePlugin.ImageFileDirectory_v2(header)).load(file)
        yield tags


def _is_page(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    return not (tags.get(Tag.NewSubfileType, 0) & _REDUCED_OR_MASK or tags.get(Tag.SubfileType) == _REDUCED)
