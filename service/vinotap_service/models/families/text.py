"""Llama, Qwen3 and GPT-2, which run as exported, and the bases from which other families override what differs."""

from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk
from vinotap_service.errors import StartupError
from vinotap_service.media.tiling import Tiler
from vinotap_service.models.capabilities import ImageTokens
from vinotap_service.models.store.folder import ModelFolder

if TYPE_CHECKING:
    import openvino as ov

    from vinotap_service.models.runtime.compiler import Compiler


class TextFamily:
    model_types: ClassVar[tuple[str, ...]] = ("llama", "qwen3", "gpt2")
    export_task: ClassVar[str] = "text-generation-with-past"
    language_graph: ClassVar[str] = "openvino_model.xml"

    def __init__(self, folder: ModelFolder, compiler: "Compiler") -> None:
        self.image_tokens: ImageTokens | None = None

    @classmethod
    def new_tiler(cls, folder: ModelFolder) -> Tiler | None:
        """None for a text model, and for one that only the fallback can run."""
        return None

    @staticmethod
    def before_export() -> None:
        """Adjusts optimum-intel, in a process that has torch."""

    def repair_paged(self, graph: "ov.Model") -> None:
        """Repairs what the transformation to paged attention gets wrong."""

    def embed(self, tokens: NDArray[np.int64], images: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        """The language graph's inputs, a row for each token. Each image's rows replace those from its offset."""
        return {"input_ids": tokens}

    def position_ids(self, chunks: list[Chunk]) -> NDArray[np.int64]:
        """The last axis has an entry for each token of the step."""
        positions = (range(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks)
        return np.fromiter(chain.from_iterable(positions), np.int64)

    def sample_tile(self) -> Tile | None:
        """A tile to test and time the vision encoder with."""
        return None

    def encode(self, tile: Tile) -> Floats:
        raise TypeError("A text model has no tiles to encode.")


class VisionFamily(TextFamily):
    model_types: ClassVar[tuple[str, ...]] = ()
    export_task = "image-text-to-text"
    language_graph = "openvino_language_model.xml"

    def __init__(self, folder: ModelFolder, compiler: "Compiler") -> None:
        super().__init__(folder, compiler)
        self._embedder = compiler.compile("openvino_text_embeddings_model.xml").create_infer_request()
        self._encoder = compiler.compile("openvino_vision_embeddings_model.xml").create_infer_request()

    def embed(self, tokens: NDArray[np.int64], images: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        embeddings = self._embedder.infer([tokens[None]])[0][0]  # [tokens, hidden]
        for offset, rows in images:
            embeddings[offset : offset + len(rows)] = rows
        return {"inputs_embeds": embeddings}


def image_settings(folder: ModelFolder) -> dict[str, Any]:
    """The image processor's settings, from the files that transformers reads them from."""
    nested = folder.read_json("processor_config.json").get("image_processor")
    if not (settings := nested or folder.read_json("preprocessor_config.json")):
        raise StartupError(f"{folder.name} has no image processor; add its preprocessor_config.json.")
    return {name: value for name, value in settings.items() if value is not None}


def normalize(pixels: NDArray[np.uint8], settings: dict[str, Any]) -> Floats:
    """Rescales and normalizes [height, width, channels] as transformers does."""
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    values: Floats = (pixels * scale).astype(np.float32)
    if settings.get("do_normalize", True):
        values -= np.array(settings["image_mean"], np.float32)
        values /= np.array(settings["image_std"], np.float32)
    return values


def sample_pixels(edge: int) -> NDArray[np.uint8]:
    return np.asarray(Image.radial_gradient("L").resize((edge, edge)).convert("RGB"))
