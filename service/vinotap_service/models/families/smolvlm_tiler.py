"""Cuts an image for SmolVLM (Idefics3): a grid of square tiles, followed by an overview of the same size."""

import math
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.media.small_print import smallest_print
from vinotap_service.media.tiling import Layout, Zoom
from vinotap_service.models.families.vision import image_settings
from vinotap_service.models.store.folder import ModelFolder

_FENCE = "<fake_token_around_image>"
# As in transformers.
DEFAULTS: dict[str, Any] = {
    "image_mean": 0.5,
    "image_std": 0.5,
    "max_image_size": {"longest_edge": 364},
    "size": {"longest_edge": 4 * 364},
    "resample": Image.Resampling.LANCZOS,
    "do_image_splitting": True,
    "do_resize": True,
}
_LARGEST_EDGE = 4096
_LEGIBLE = 10  # pixels: SmolVLM-256M begins to misread a line of print that is scaled to less than this height


class SmolVlmTiler:
    """Gives the pixels of transformers' processor, whose import alone would take a third of a warm start."""

    marker = "<image>"
    indivisible = False

    def __init__(self, folder: ModelFolder) -> None:
        settings = DEFAULTS | image_settings(folder)
        self.placeholder: int = folder.config["image_token_id"]
        self._edge: int = settings["max_image_size"]["longest_edge"]
        self._high: int = settings["size"]["longest_edge"]
        self._filter = Image.Resampling(settings["resample"])
        self._splits: bool = settings["do_image_splitting"]
        self._scales: bool = settings["do_resize"]
        # What an image's longer side can be scaled to for a grid, from two tiles across to high detail.
        self._grid_edges = [*range(2 * self._edge, self._high, self._edge), self._high] * (self._high > self._edge)
        across = self._edge // folder.config["vision_config"]["patch_size"]
        self._tile_tokens: int = (across // folder.config["scale_factor"]) ** 2

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        edge = self._longest_edge(width, height, detail)
        return self._tile_tokens * (self._count_tiles(width, height, edge) if edge else 1)

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout:
        return self._cut(image, self._longest_edge(image.width, image.height, detail))

    def zoom_for(self, image: Image.Image) -> Zoom | None:
        plain = self._longest_edge(image.width, image.height, "auto") or self._edge
        if plain >= self._high or not (height := smallest_print(image)):
            return None
        if (needed := max(image.size) * _LEGIBLE / height) <= plain:
            return None
        edge = next((edge for edge in self._grid_edges if edge >= needed), self._high)
        return Zoom(edge, self._text(*self._grid(*image.size, edge)))

    def lay_out_zoomed(self, image: Image.Image, zoom: Zoom) -> Layout:
        return self._cut(image, zoom.edge)

    def _cut(self, image: Image.Image, edge: int | None) -> Layout:
        side, (rows, columns) = self._edge, self._grid(*image.size, edge) if edge else (0, 0)
        if edge:
            image = image.resize(self._scaled(*image.size, edge), self._filter)
        if rows:
            image = image.resize((columns * side, rows * side), self._filter)
        corners = product(range(0, rows * side, side), range(0, columns * side, side))
        tiles = [image.crop((left, top, left + side, top + side)) for top, left in corners]
        tiles.append(image.resize((side, side), self._filter))
        # Tiles stay in 8 bits, a quarter of the memory, until they are encoded.
        pixels = [np.ascontiguousarray(np.asarray(tile).transpose(2, 0, 1)) for tile in tiles]
        return Layout(self._text(rows, columns), [(one, self._tile_tokens) for one in pixels])

    def _text(self, rows: int, columns: int) -> str:
        slots = self.marker * self._tile_tokens
        grid = "".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return (f"{grid}\n" if grid else "") + f"{_FENCE}<global-img>{slots}{_FENCE}"

    def _longest_edge(self, width: int, height: int, detail: Detail) -> int | None:
        """What the image is scaled to before it is cut, or None for one tile."""
        if detail != "auto":
            return self._high if detail == "high" else None
        allowed = min(width * height // self._edge**2, self._count_tiles(width, height, self._high))
        edges = reversed(self._grid_edges)
        return next((edge for edge in edges if self._count_tiles(width, height, edge) <= allowed), None)

    def _count_tiles(self, width: int, height: int, edge: int) -> int:
        return math.prod(self._grid(width, height, edge)) + 1

    def _grid(self, width: int, height: int, edge: int) -> tuple[int, int]:
        """Rows and columns, which are 0 where the overview is all."""
        width, height = self._scaled(width, height, edge)
        along = math.ceil(max(width, height) / self._edge)
        across = max(1, math.ceil(_shorter_side(width, height, along * self._edge) / self._edge))
        if along == 1 or not self._splits:
            return 0, 0
        return (across, along) if width >= height else (along, across)

    def _scaled(self, width: int, height: int, edge: int) -> tuple[int, int]:
        if not self._scales:
            return width, height
        edge = min(edge, _LARGEST_EDGE)
        shorter = _shorter_side(width, height, edge)
        shorter = max(1, shorter + shorter % 2)
        return (edge, shorter) if width >= height else (shorter, edge)


def _shorter_side(width: int, height: int, longer: int) -> int:
    """Of an image scaled to this longer side. The order of the operations decides how it rounds."""
    return int(longer / (width / height) if width >= height else longer * (width / height))
