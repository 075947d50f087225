"""Builds, measures and keeps the variants of a model that have a lower rank."""

import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from vinotap_service import resources
from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.job import Prompt
from vinotap_service.engine.logprobs import Floats, score
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import StartupError
from vinotap_service.models.families import family_of
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.compiler import Compiler, graph_identity
from vinotap_service.models.runtime.graph import read_graph
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.runtime.stateful import StatefulSequence
from vinotap_service.models.store.digest import weights_digest
from vinotap_service.models.store.entries import build_once, entry_name, is_intact
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report
from vinotap_service.models.variants import FULL_RANK, reduction, variant_of
from vinotap_service.models.verification.sample import EXACT

_GRAPH, _RECORD = "model.xml", "record.json"
_LAYOUT_VERSION = 1  # raise it when ranks made by older code must not be served


@dataclass(frozen=True, slots=True)
class Samples:
    """Text to fit the ranks on, and other text to judge them by."""

    calibration: list[Prompt]
    unseen: list[Prompt]
    source: str  # a hash of the operator's file, or "" for the model's own writing


@dataclass(frozen=True, slots=True)
class Figures:
    tokens_per_second: float
    perplexity: float
    top_token_agreement: float


class Ranks:
    def __init__(self, folder: ModelFolder, options: ModelOptions) -> None:
        self._folder = folder
        self._options = options
        self._path = folder.path / family_of(folder).language_graph
        self._digest = weights_digest(folder, options.cache_dir)

    def missing(self, wanted: list[int], source: str) -> list[int]:
        """With no `source`, a rank from any calibration will do."""
        absent = [rank for rank in wanted if not is_intact(self._entry(rank))]
        if absent and not reduction.feed_forwards(read_graph(ov.Core(), self._path)):
            raise StartupError(f"{self._folder.name} has no gated feed-forward layers to reduce; leave out --ranks.")
        return [rank for rank in wanted if rank in absent or source not in ("", self.record(rank)["source"])]

    def graph(self, rank: int) -> Path:
        return self._entry(rank) / _GRAPH

    def record(self, rank: int) -> dict[str, Any]:
        record: dict[str, Any] = json.loads((self._entry(rank) / _RECORD).read_text())
        return record

    def figures(self, ranks: list[int]) -> dict[int, Figures]:
        """The full rank's figures are those measured beside the first of `ranks`."""
        full = {FULL_RANK: Figures(**self.record(ranks[0])["full"])}
        return full | {rank: Figures(**self.record(rank)["own"]) for rank in ranks}

    def build(self, ranks: list[int], samples: Samples, runner: PagedRunner, report: Report) -> None:
        """Adds each rank to `runner`, whose cache it writes to."""
        core = ov.Core()
        graphs = {rank: read_graph(core, self._path) for rank in ranks}
        layers = {rank: reduction.feed_forwards(graph) for rank, graph in graphs.items()}
        report(f"Calibrating on {sum(len(one.tokens) for one in samples.calibration)} tokens")
        units: list[list[int]] = []
        for index, gram in enumerate(self._grams(samples.calibration, runner)):
            order, damped = reduction.order_units(reduction.read_weight(layers[ranks[0]][index].down), gram)
            units.append(order.tolist())
            for rank in ranks:
                reduction.reduce(layers[rank][index], order[: max(1, len(order) * rank // FULL_RANK)], damped)
        for rank in ranks:
            report(f"Measuring rank {rank}")

            def write(target: Path, rank: int = rank) -> None:
                graphs[rank].validate_nodes_and_infer_types()
                ov.save_model(graphs.pop(rank), target / _GRAPH, compress_to_fp16=False)
                runner.add_variant(variant_of(rank), target / _GRAPH)
                full, own = _measure(runner, rank, samples.unseen)
                record = {"source": samples.source, "full": asdict(full), "own": asdict(own), "units": units}
                (target / _RECORD).write_text(json.dumps(record))

            if self._entry(rank).is_dir() and samples.source not in ("", self.record(rank)["source"]):
                shutil.rmtree(self._entry(rank).rename(self._entry(rank).with_suffix(f".{time.time_ns()}")))
            build_once(self._entry(rank), write, owner=self._folder.path)

    def _grams(self, prompts: list[Prompt], runner: PagedRunner) -> Iterator[NDArray[np.float64]]:
        """XᵀX of each layer's inner activations, for as many layers in a pass as fit in memory."""
        compiler = Compiler(ov.Core(), self._folder.path, "CPU", replace(self._options, ov_config=EXACT), cached=False)
        family: TextFamily = family_of(self._folder)(self._folder, compiler)
        chunks = [Chunk(one.tokens, 0, [], 0, _images(one, runner), tiles=one.tiles) for one in prompts]
        widths = [layer.width for layer in reduction.feed_forwards(read_graph(compiler.core, self._path))]
        at_once = max(1, resources.available_memory() // 4 // (8 * max(widths) ** 2))
        for first in range(0, len(widths), at_once):
            graph = read_graph(compiler.core, self._path)
            layers = reduction.feed_forwards(graph)[first : first + at_once]
            graph.add_outputs([layer.down.input_value(0) for layer in layers])
            compiled = compiler.compile_uncached(graph)
            # In 32 bits, the few huge activations that language models have would drown all the others.
            grams = [np.zeros((layer.width, layer.width), np.float64) for layer in layers]
            for chunk in chunks:
                for gram, inner in zip(grams, StatefulSequence(family, compiled).run(chunk)[1:], strict=True):
                    gram += (x := inner.reshape(-1, len(gram)).astype(np.float64)).T @ x
            yield from grams

    def _entry(self, rank: int) -> Path:
        """Named by the weights and not by their path or time, so that a copy of the cache keeps its ranks."""
        ranks, label = self._options.cache_dir / "ranks", f"{self._folder.name}-{rank}"
        entry = ranks / entry_name(label, self._digest, _LAYOUT_VERSION)
        released = ranks / entry_name(label, graph_identity(self._path))  # as earlier releases named it
        return released if released.is_dir() and not entry.is_dir() else entry


def _images(prompt: Prompt, runner: PagedRunner) -> list[tuple[int, Floats]]:
    return [(at, runner.encode(tile).copy()) for at, tile in prompt.tiles]


def _measure(runner: PagedRunner, rank: int, prompts: list[Prompt]) -> list[Figures]:
    """Measures the full rank and `rank` in turns, so that both see the same machine load."""
    both, blocks = (FULL_RANK, rank), tables_for(runner, list(range(runner.block_count)))
    logprobs, best, seconds = ({one: list[float]() for one in both} for _ in range(3))
    for prompt in prompts:
        tokens = prompt.tokens
        for one in both:
            logits = runner.run([Chunk(tokens[:-1], 0, blocks, len(tokens) - 1, variant=variant_of(one))])
            logprobs[one] += [score(row, token, 0).logprob for row, token in zip(logits, tokens[1:], strict=True)]
            best[one] += logits.argmax(axis=1).tolist()
            for _ in range(8):
                began = time.monotonic()
                runner.run([Chunk(tokens[-1:], len(tokens) - 1, blocks, 1, variant=variant_of(one))])
                seconds[one].append(time.monotonic() - began)
    agreement = {one: float(np.equal(best[one], best[FULL_RANK]).mean()) for one in both}
    return [Figures(1 / median(seconds[one]), float(np.exp(-np.mean(logprobs[one]))), agreement[one]) for one in both]
