"""Llama, Qwen3 and GPT-2, which run as exported, and the bases from which other families override what differs."""

from typing import Any, ClassVar

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import StartupError
from vinotap_service.media.tiling import Tiler
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.store.folder import ModelFolder


class TextFamily:
    model_types: ClassVar[tuple[str, ...]] = ("llama", "qwen3", "gpt2")
    export_task: ClassVar[str] = "text-generation-with-past"
    language_graph: ClassVar[str] = "openvino_model.xml"

    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        self.tiler: Tiler | None = None

    @staticmethod
    def before_export() -> None:
        """Adjusts optimum-intel, in a process that has torch."""

    def repair_paged(self, graph: ov.Model) -> None:
        """Mends what the transformation to paged attention gets wrong."""

    def embed(self, tokens: NDArray[np.int64], pictures: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        """The language graph's inputs, a row for each token. Each picture's rows replace those from its offset."""
        return {"input_ids": tokens}

    def encode(self, tile: Tile) -> Floats:
        raise TypeError("A text model has no tiles to encode.")


class VisionFamily(TextFamily):
    model_types: ClassVar[tuple[str, ...]] = ()
    export_task = "image-text-to-text"
    language_graph = "openvino_language_model.xml"

    def __init__(self, folder: ModelFolder, compiler: Compiler) -> None:
        self._embedder = compiler.compile("openvino_text_embeddings_model.xml").create_infer_request()
        self._encoder = compiler.compile("openvino_vision_embeddings_model.xml").create_infer_request()

    def embed(self, tokens: NDArray[np.int64], pictures: list[tuple[int, Floats]]) -> dict[str, NDArray[Any]]:
        embeddings = self._embedder.infer([tokens[None]])[0][0]  # [tokens, hidden]
        for offset, rows in pictures:
            embeddings[offset : offset + len(rows)] = rows
        return {"inputs_embeds": embeddings}


def read_image_processor(kind: Any, folder: ModelFolder) -> Any:
    """Take `kind` from its own module: the name that transformers exports insists on torch, though it needs none."""
    try:
        return kind.from_pretrained(folder.path, local_files_only=True)
    except OSError as error:
        raise StartupError(f"{folder.name} has no image processor; add its preprocessor_config.json.") from error
