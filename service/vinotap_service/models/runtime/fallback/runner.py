"""Makes optimum-intel's `generate` look like the engine's Runner."""

import logging
import multiprocessing
import sys
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.cache.full_attention import FullAttentionSpec
from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.job import Tile
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.errors import Reason, RequestError, StartupError, gist
from vinotap_service.models.capabilities import Capability, ImageTokens
from vinotap_service.models.runtime.compiler import device_config
from vinotap_service.models.runtime.fallback.pieces import PromptCutter
from vinotap_service.models.runtime.positions import LongRope
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.processes import children

log = logging.getLogger(__name__)


class FallbackRunner:
    """An image is one tile, and its pixels pass through the engine in place of an embedding."""

    engine, kernels = "optimum", "openvino"
    block_count = 1
    cache_bytes = 0
    repeatable = False

    def __init__(self, folder: ModelFolder, options: ModelOptions, context: int) -> None:
        self.block_size = context + 1  # a block that never fills is never offered to the prefix cache
        self.cache_groups: list[CacheSpec] = [FullAttentionSpec(self.block_count)]
        self.variants = [""]
        self.device = "CPU" if options.device == "auto" else options.device
        config = device_config(self.device, options)
        self.precision = config.get("INFERENCE_PRECISION_HINT", "auto")
        self._loading = ("load", ModelFolder(folder.path, folder.name, folder.trusted), self.device, config)
        self._lock = threading.RLock()
        self._prompt: PromptCutter | None = None  # None once the rest of the sequence goes token by token
        self._takes_pieces = True
        try:
            self.vocabulary_size, marker, self._placeholder = self._start_worker()
        except (RuntimeError, EOFError) as error:
            raise StartupError(f"optimum-intel cannot run {folder.name}: {gist(error)}; choose another.") from error
        self.image_tokens = ImageTokens(marker=marker, placeholder=self._placeholder) if marker else None
        self.capabilities = frozenset({Capability.GENERATE, Capability.IMAGES} if marker else {Capability.GENERATE})
        long_rope = LongRope.of(folder.text_config)
        self.short_context = long_rope.limit if long_rope else sys.maxsize
        # LongRoPE encodes every position by the whole prompt's length, and an image cannot go token by token.
        self._reads_at_once = bool(long_rope) or (bool(marker) and not self._takes_pieces)
        if self._reads_at_once:
            log.warning("%s computes a prompt in one step, so a long one needs a larger --stall-timeout", folder.name)
        elif not self._takes_pieces:
            log.warning("%s computes a long prompt token by token; if it stalls, lower --step-tokens", folder.name)

    def scheduler_config(self, wanted: SchedulerConfig) -> SchedulerConfig:
        """One sequence at a time, run to its end: `generate` can neither batch nor resume."""
        step_tokens = sys.maxsize if self._reads_at_once else wanted.step_tokens
        return replace(wanted, step_tokens=step_tokens, max_sequences=1, turn_tokens=sys.maxsize, speculation=False)

    def run(self, chunks: list[Chunk]) -> Floats:
        [chunk] = chunks
        if chunk.start == 0:
            self._prompt = PromptCutter(self._placeholder, partial(self._call, "count_placeholders"))
        logits = np.empty((0, self.vocabulary_size), np.float32)
        if (prompt := self._prompt) is None:
            for token in chunk.tokens:
                logits = self._call("take", token)
        else:
            prompt.add(chunk.tokens, [Image.fromarray(pixels[0]) for _, pixels in chunk.embeddings])
            if chunk.logit_rows or not (self._takes_pieces or self._reads_at_once):
                self._prompt, logits = None, self._call("read", prompt.rest())
            elif not self._reads_at_once and (piece := prompt.ready()):
                self._call("read", piece)
        return logits[: chunk.logit_rows]

    def encode(self, tile: Tile) -> Floats:
        return tile.pixels[None]

    def copy_block(self, group: int, source: int, target: int) -> None:
        raise TypeError("With one place in the batch, nothing is forked.")

    def expand(self, pixels: NDArray[Any]) -> str:
        """The text that the model's processor writes for an image. Thread-safe."""
        try:
            return str(self._call("expand", Image.fromarray(pixels)))
        except RuntimeError as error:
            raise RequestError(Reason.INVALID_IMAGE, f"The model's processor refused an image: {error}.") from None

    def _start_worker(self) -> Any:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            module, descriptor = "vinotap_service.models.runtime.fallback.worker", theirs.fileno()
            self._worker = children.spawn(module, str(descriptor), inherit=[descriptor])
        *facts, self._takes_pieces = self._call(*self._loading)
        return facts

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
