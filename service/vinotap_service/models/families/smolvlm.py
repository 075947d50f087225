"""SmolVLM (Idefics3): a picture is a grid of square tiles, followed by an overview of the same size."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from vinotap_service.chat.messages import Detail
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.media.tiling import Layout
from vinotap_service.models.families.text import VisionFamily, read_image_processor
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.store.folder import ModelFolder

_FENCE = "<fake_token_around_image>"


class SmolVlmTiler:
    marker = "<image>"
    indivisible = False

    def __init__(self, folder: ModelFolder) -> None:
        self._processor = read_image_processor(Idefics3ImageProcessorPil, folder)
        self.placeholder: int = folder.config["image_token_id"]
        self._edge: int = self._processor.max_image_size["longest_edge"]
        self.patches_across: int = self._edge // folder.config["vision_config"]["patch_size"]
        self._tile_tokens: int = (self.patches_across // folder.config["scale_factor"]) ** 2

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        edge = self._longest_edge(width, height, detail)
        return self._tile_tokens * (self._count_tiles(width, height, edge) if edge else 1)

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout:
        edge = self._longest_edge(image.width, image.height, detail)
        sizing = {"size": {"longest_edge": edge}} if edge else {"do_resize": False, "do_image_splitting": False}
        # Tiles stay in 8 bits, a quarter of the memory, until they are encoded.
        cut = self._processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **sizing
        )
        rows, columns, slots = cut["rows"][0][0], cut["cols"][0][0], self.marker * self._tile_tokens
        grid = "".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        text = (f"{grid}\n" if grid else "") + f"{_FENCE}<global-img>{slots}{_FENCE}"
        return Layout(text, [(np.ascontiguousarray(tile), self._tile_tokens) for tile in cut["pixel_values"][0]])

    def normalize(self, pixels: NDArray[np.uint8]) -> Floats:
        processor = self._processor
        scaled = processor.rescale(pixels, processor.rescale_factor)
        return np.asarray(processor.normalize(scaled, processor.image_mean, processor.image_std), np.float32)

    def _longest_edge(self, width: int, height: int, detail: Detail) -> int | None:
        """What the picture is scaled to before it is cut, or None for one tile."""
        high: int = self._processor.size["longest_edge"]
        if detail != "auto":
            return high if detail == "high" else None
        allowed = min(width * height // self._edge**2, self._count_tiles(width, height, high))
        edges = (min(across * self._edge, high) for across in range(math.ceil(high / self._edge), 1, -1))
        return next((edge for edge in edges if self._count_tiles(width, height, edge) <= allowed), None)

    def _count_tiles(self, width: int, height: int, edge: int) -> int:
        tiles, _, _ = self._processor.get_number_of_image_patches(height, width, {"size": {"longest_edge": edge}})
        return max(1, int(tiles))


class SmolVlm(VisionFamily):
    model_types = ("idefics3", "smolvlm")

    tiler: SmolVlmTiler

    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        super().__init__(folder, compiler)
        self.tiler = SmolVlmTiler(folder)

    @staticmethod
    def before_export() -> None:
        from optimum.exporters.openvino import model_configs

        # optimum-intel refuses transformers 5 for this family, but its export is right: the parity tests show it.
        model_configs.Idefics3OpenVINOConfig.MAX_TRANSFORMERS_VERSION = None
        model_configs.SmolVLMOpenVINOConfig.MAX_TRANSFORMERS_VERSION = None

    def encode(self, tile: Tile) -> Floats:
        across = self.tiler.patches_across
        inputs = {
            "pixel_values": self.tiler.normalize(tile.pixels)[None],
            "patch_attention_mask": np.ones((1, across, across), bool),
            # A tile is always full, so its patches simply count up. optimum-intel's own runtime gets this wrong.
            "patch_position_ids": np.arange(across * across)[None],
        }
        embeddings: Floats = self._encoder.infer(inputs)[0][0]
        return embeddings
