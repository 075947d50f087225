"""Cuts an image for SmolVLM (Idefics3): a grid of square tiles, followed by an overview of the same size."""

import numpy as np
from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.media.small_print import smallest_print
from vinotap_service.media.tiling import Layout, Zoom
from vinotap_service.models.families.vision import image_settings
from vinotap_service.models.store.folder import ModelFolder

_FENCE = "<fake_token_around_image>"
_LEGIBLE = 10  # pixels: SmolVLM-256M begins to misread a line of print that is scaled to less than this height


class SmolVlmTiler:
    marker = "<image>"
    indivisible = False

    def __init__(self, folder: ModelFolder) -> None:
        # From its own module: the name that transformers exports insists on torch.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._processor = Idefics3ImageProcessorPil.from_dict(image_settings(folder))
        self.placeholder: int = folder.config["image_token_id"]
        self._edge: int = self._processor.max_image_size["longest_edge"]
        self._high: int = self._processor.size["longest_edge"]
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
        _, rows, columns = self._grid(image.width, image.height, edge)
        return Zoom(edge, self._text(rows, columns))

    def lay_out_zoomed(self, image: Image.Image, zoom: Zoom) -> Layout:
        return self._cut(image, zoom.edge)

    def _cut(self, image: Image.Image, edge: int | None) -> Layout:
        sizing = {"size": {"longest_edge": edge}} if edge else {"do_resize": False, "do_image_splitting": False}
        # Tiles stay in 8 bits, a quarter of the memory, until they are encoded.
        cut = self._processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **sizing
        )
        tiles = [(np.ascontiguousarray(tile), self._tile_tokens) for tile in cut["pixel_values"][0]]
        return Layout(self._text(cut["rows"][0][0], cut["cols"][0][0]), tiles)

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
        return max(1, int(self._grid(width, height, edge)[0]))

    def _grid(self, width: int, height: int, edge: int) -> tuple[int, int, int]:
        """The number of tiles with the overview, of rows, and of columns."""
        size = {"size": {"longest_edge": edge}}
        tiles, rows, columns = self._processor.get_number_of_image_patches(height, width, size)
        return tiles, rows, columns
