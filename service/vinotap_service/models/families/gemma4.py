"""Gemma 4: a picture is one tile, scaled to a budget of soft tokens, and each layer has an embedding of its own."""

from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops
from PIL import Image
from transformers.models.gemma4 import image_processing_pil_gemma4 as processing

from vinotap_service.chat.messages import Detail
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.media.tiling import Layout
from vinotap_service.models.families.text import VisionFamily, read_image_processor
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.store.folder import ModelFolder

_SOFT_TOKENS = {"low": 70, "auto": 280, "high": 1120}
# Inputs of a PagedAttention node.
_SLIDING_WINDOW, _TOKEN_TYPES = 10, 25


class Gemma4Tiler:
    def __init__(self, folder: ModelFolder) -> None:
        self._processor = read_image_processor(processing.Gemma4ImageProcessorPil, folder)
        self.placeholder: int = folder.config["image_token_id"]
        self.indivisible = folder.text_config.get("use_bidirectional_attention") == "vision"
        tokens = [folder.config["boi_token_id"], self.placeholder, folder.config["eoi_token_id"]]
        self._opening, self.marker, self._closing = folder.tokenizer.convert_ids_to_tokens(tokens)

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        width, height = self._scaled(width, height, detail)
        return int(width * height // (self._processor.patch_size * self._processor.pooling_kernel_size) ** 2)

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout:
        count = self.count_tokens(*image.size, detail)
        pixels = np.asarray(image.resize(self._scaled(*image.size, detail), self._processor.resample))
        return Layout(self._opening + self.marker * count + self._closing, [(pixels, count)])

    def patches(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        inputs = self._processor([Image.fromarray(pixels)], do_resize=False, max_soft_tokens=_SOFT_TOKENS["high"])
        positions = np.asarray(inputs["image_position_ids"], np.int64)
        real = positions[0, :, 0] >= 0  # the padding that fills the budget would only cost time
        values = np.asarray(inputs["pixel_values"], np.float32)
        return {"pixel_values": values[:, real], "image_position_ids": positions[:, real]}

    def _scaled(self, width: int, height: int, detail: Detail) -> tuple[int, int]:
        patch, pooling = self._processor.patch_size, self._processor.pooling_kernel_size
        patches = _SOFT_TOKENS[detail] * pooling**2
        height, width = processing.get_aspect_ratio_preserving_size(height, width, patch, patches, pooling)
        return width, height


class Gemma4(VisionFamily):
    model_types = ("gemma4",)

    tiler: Gemma4Tiler

    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        super().__init__(folder, compiler)
        self.tiler = Gemma4Tiler(folder)
        self._per_layer = compiler.compile("openvino_text_embeddings_per_layer_model.xml").create_infer_request()

    def repair_paged(self, graph: ov.Model) -> None:
        # A picture attends to itself both ways in the sliding layers only, but for some exports the transformation
        # lets it in all.
        for node in graph.get_ops() if self.tiler.indivisible else ():
            if node.get_type_name() == "PagedAttentionExtension" and _is_zero(node.input_value(_SLIDING_WINDOW)):
                node.input(_TOKEN_TYPES).replace_source_output(ops.constant(np.empty(0, np.int32)).output(0))

    def embed(self, tokens: NDArray[np.int64], pictures: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        inputs = super().embed(tokens, pictures)
        inputs["per_layer_inputs"] = self._per_layer.infer([tokens[None]])[0][0][:, None]  # [tokens, 1, layers, width]
        if self.tiler.indivisible:
            inputs["token_type_ids"] = types = np.zeros((len(tokens), 1), np.int64)
            for offset, rows in pictures:
                types[offset : offset + len(rows)] = 1
        return inputs

    def encode(self, tile: Tile) -> Floats:
        embeddings: Floats = self._encoder.infer(self.tiler.patches(tile.pixels))[0]
        return embeddings.reshape(tile.length, -1)


def _is_zero(value: ov.Output) -> bool:
    node = value.get_node()
    return node.get_type_name() == "Constant" and not node.get_data().any()
