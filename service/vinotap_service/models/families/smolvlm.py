"""SmolVLM (Idefics3): an image is a grid of square tiles, followed by an overview of the same size."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.models.capabilities import ImageTokens
from vinotap_service.models.families.smolvlm_tiler import DEFAULTS, SmolVlmTiler
from vinotap_service.models.families.vision import VisionFamily, image_settings, normalize, sample_pixels
from vinotap_service.models.store.folder import ModelFolder

if TYPE_CHECKING:
    import openvino as ov

    from vinotap_service.models.runtime.compiler import Compiler


class SmolVlm(VisionFamily):
    model_types = ("idefics3", "smolvlm")

    def __init__(self, folder: ModelFolder, compiler: "Compiler") -> None:
        self._settings = DEFAULTS | image_settings(folder)
        self._edge: int = self._settings["max_image_size"]["longest_edge"]
        self._patches_across: int = self._edge // folder.config["vision_config"]["patch_size"]
        self._tile_tokens: int = (self._patches_across // folder.config["scale_factor"]) ** 2
        super().__init__(folder, compiler)
        self.image_tokens = ImageTokens(marker=SmolVlmTiler.marker, placeholder=folder.config["image_token_id"])

    def edit_encoder(self, graph: "ov.Model", compiler: "Compiler") -> None:
        """A tile is always full. So its attention needs no mask, and its shapes are known."""
        from openvino import opset13 as ops

        from vinotap_service.models.runtime.graph import nodes_of
        from vinotap_service.models.runtime.kernels.fusion import fuse

        if compiler.kernels:
            for node in nodes_of(graph, "ScaledDotProductAttention"):
                node.input(3).replace_source_output(ops.constant(0, np.float32).output(0))
            shapes = {name: value.shape for name, value in self._encoder_inputs(self.sample_tile()).items()}
            fuse(graph, compiler.kernels, shapes, self._patches_across**2, context=0)

    @classmethod
    def new_tiler(cls, folder: ModelFolder) -> SmolVlmTiler:
        return SmolVlmTiler(folder)

    @staticmethod
    def before_export() -> None:
        from optimum.exporters.openvino import model_configs

        # optimum-intel refuses transformers 5 for this family, but its export is right: the parity tests show it.
        model_configs.Idefics3OpenVINOConfig.MAX_TRANSFORMERS_VERSION = None
        model_configs.SmolVLMOpenVINOConfig.MAX_TRANSFORMERS_VERSION = None

    def sample_tile(self) -> Tile:
        return Tile(b"", self._tile_tokens, sample_pixels(self._edge).transpose(2, 0, 1))

    def encode(self, tile: Tile) -> Floats:
        embeddings: Floats = self._encoder.infer(self._encoder_inputs(tile))[0][0]
        return embeddings

    def _encoder_inputs(self, tile: Tile) -> dict[str, NDArray[Any]]:
        across = self._patches_across
        values = normalize(tile.pixels.transpose(1, 2, 0), self._settings).transpose(2, 0, 1)
        return {
            "pixel_values": np.ascontiguousarray(values)[None],
            "patch_attention_mask": np.ones((1, across, across), bool),
            # A tile is always full, so its patches simply count up. optimum-intel's own runtime gets this wrong.
            "patch_position_ids": np.arange(across * across)[None],
        }
