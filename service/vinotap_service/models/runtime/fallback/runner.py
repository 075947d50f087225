"""Makes optimum-intel's `generate` look like the engine's Runner."""

import multiprocessing
import sys
import threading
from typing import Any

import numpy as np
from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.engine.job import FULL_RANK, Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk
from vinotap_service.engine.scheduler import Budget
from vinotap_service.errors import Reason, RequestError, StartupError, gist
from vinotap_service.media.tiling import Layout
from vinotap_service.models.options import ModelOptions
from vinotap_service.models.runtime.compiler import device_config
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.processes import children

# One sequence, whole, to its end: `generate` can neither batch nor resume.
BUDGET = Budget(step_tokens=sys.maxsize, max_sequences=1, turn_tokens=sys.maxsize, speculation=False)


class FallbackRunner:
    """Also its own Tiler. A picture is one tile, and what the engine takes for its embedding is the picture itself."""

    indivisible = False
    block_count = 1
    ranks = (FULL_RANK,)
    repeatable = False

    def __init__(self, folder: ModelFolder, options: ModelOptions, context: int) -> None:
        self.block_size = context + 1  # a block that never fills is never offered to the prefix cache
        self.device = "CPU" if options.device == "auto" else options.device
        config = device_config(self.device, options)
        self.precision = config.get("INFERENCE_PRECISION_HINT", "auto")
        self._loading = ("load", ModelFolder(folder.path, folder.name, folder.trusted), self.device, config)
        self._lock = threading.RLock()
        self._unsent: list[int] = []
        self._images: list[Image.Image] | None = None  # None once the sequence has begun
        try:
            self.vocabulary_size, self.marker, self.placeholder = self._start_worker()
        except (RuntimeError, EOFError) as error:
            raise StartupError(f"optimum-intel cannot run {folder.name}: {gist(error)}; choose another.") from error
        self.tiler = self if self.marker else None

    def run(self, chunks: list[Chunk]) -> Floats:
        [chunk] = chunks
        if chunk.start == 0:
            self._unsent, self._images = [], []
        self._unsent += chunk.tokens
        if self._images is not None:
            self._images += [Image.fromarray(pixels[0]) for _, pixels in chunk.embeddings]
        if not chunk.logit_rows:
            return np.empty((0, self.vocabulary_size), np.float32)
        tokens, images, self._unsent, self._images = self._unsent, self._images, [], None
        calls = [("take", token) for token in tokens] if images is None else [("begin", tokens, images)]
        logits: Floats = [self._call(*call) for call in calls][-1]
        return logits

    def keep(self, chunk: Chunk, count: int) -> None:
        raise TypeError("`generate` cannot check a guess.")

    def encode(self, tile: Tile) -> Floats:
        return tile.pixels[None]

    def copy_block(self, source: int, target: int) -> None:
        raise TypeError("With one place in the batch, nothing is forked.")

    def count_tokens(self, width: int, height: int, detail: Detail) -> int:
        if detail == "low":
            raise RequestError(Reason.UNSUPPORTED, "This model runs on the fallback engine, which has no low detail.")
        return 1  # only the processor knows more

    def lay_out(self, image: Image.Image, detail: Detail) -> Layout:
        try:
            return Layout(self._call("expand", image), [(np.asarray(image), 1)])
        except RuntimeError as error:
            raise RequestError(Reason.INVALID_IMAGE, f"The model's processor refused a picture: {error}.") from None

    def _start_worker(self) -> Any:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            module, descriptor = "vinotap_service.models.runtime.fallback.worker", theirs.fileno()
            self._worker = children.spawn(module, str(descriptor), inherit=[descriptor])
        return self._call(*self._loading)

    def _call(self, *call: object) -> Any:
        with self._lock:
            if self._worker.poll() is not None:
                self._start_worker()  # its death failed one request, and need not fail more
            try:
                self._pipe.send(call)
                answer = self._pipe.recv()
            except (EOFError, OSError):
                raise EOFError(f"its worker ended with status {self._worker.wait()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer
