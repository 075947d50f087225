"""The base of the families that take images. By itself it only tells how a model is exported, for the fallback."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.store.folder import ModelFolder

if TYPE_CHECKING:
    import openvino as ov

    from vinotap_service.models.runtime.compiler import Compiler


class VisionFamily(TextFamily):
    export_task = "image-text-to-text"
    language_graph = "openvino_language_model.xml"

    def __init__(self, folder: ModelFolder, compiler: "Compiler") -> None:
        super().__init__(folder, compiler)
        self._embedder = compiler.compile("openvino_text_embeddings_model.xml").create_infer_request()
        edit = partial(self.edit_encoder, compiler=compiler)
        self._encoder = compiler.compile("openvino_vision_embeddings_model.xml", edit).create_infer_request()

    def edit_encoder(self, graph: "ov.Model", compiler: "Compiler") -> None:
        """Adjusts the vision encoder before it is compiled."""

    def embed(self, tokens: NDArray[np.int64], images: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        embeddings = self._embedder.infer([tokens[None]])[0][0]  # [tokens, hidden]
        for offset, rows in images:
            embeddings[offset : offset + len(rows)] = rows
        return {"inputs_embeds": embeddings}


def token_types(count: int, images: list[tuple[int, Floats]]) -> NDArray[np.int64]:
    """[tokens, 1], with 1 for the tokens of an image."""
    types = np.zeros((count, 1), np.int64)
    for offset, rows in images:
        types[offset : offset + len(rows)] = 1
    return types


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
