"""Compares a model's paged graph with its stateful one. The transformation between them can fail silently."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from vinotap_service.config.schema import ModelOptions
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Chunk, tables_for
from vinotap_service.errors import gist
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.compiler import Compiler, graph_identity
from vinotap_service.models.runtime.devices import encode_sample
from vinotap_service.models.runtime.graph import read_graph
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.entries import CacheError, build_once, entry_name
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report

log = logging.getLogger(__name__)

# Without the roundings that differ between the two graphs, any real fault stands far above the noise.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_TOLERANCE = 0.02  # of the logits' standard deviation
_LENGTH, _CUT, _IMAGE = 44, 37, range(5, 17)


def find_disagreement(folder: ModelFolder, kind: type[TextFamily], options: ModelOptions, report: Report) -> str:
    """What is wrong with the paged graph, or "". It is found once and then read from the cache."""
    verdict = None

    def check() -> str:
        report(f"Checking the paged graph of {folder.name}; this happens once")
        return _compare(folder, kind, replace(options, ov_config=EXACT))

    def write(target: Path) -> None:
        nonlocal verdict
        (target / "verdict").write_text(verdict := check())

    path = folder.path / kind.language_graph
    entry = options.cache_dir / "checks" / entry_name(folder.name, graph_identity(path))
    try:
        try:
            build_once(entry, write, owner=folder.path)
        except CacheError as error:
            log.warning("The check of the paged graph is not cached. %s", error)
            return check() if verdict is None else verdict
    except RuntimeError as error:  # not cached, since it may be a passing lack of memory
        return f"its graphs fail: {gist(error)}"
    return (entry / "verdict").read_text()


def _compare(folder: ModelFolder, kind: type[TextFamily], options: ModelOptions) -> str:
    compiler = Compiler(ov.Core(), folder.path, "CPU", options, cached=False)
    family = kind(folder, compiler)
    rng = np.random.default_rng(0)
    tokens, other = rng.integers(10, min(1000, folder.text_config["vocab_size"]), (2, _LENGTH))
    images = []
    if family.image_tokens:
        images = [(_IMAGE.start, family.embed(other[: len(_IMAGE)], [])["inputs_embeds"])]
        tokens[_IMAGE] = family.image_tokens.placeholder
    graph = read_graph(compiler.core, folder.path / family.language_graph)
    if not graph.get_sinks():
        return "its IR is not stateful"
    expected = run_stateful(compiler.compile_uncached(graph), family.embed(tokens, images), _LENGTH)[0][0, -1]
    del graph
    runner = PagedRunner(family, compiler, lambda block_bytes, block_size: 4, tuned=False)
    # Two sequences, in two steps, across a block's end: one sequence alone would hide wrong positions.
    ours, theirs = tokens.tolist(), other.tolist()
    our_blocks, their_blocks = tables_for(runner, [2, 0]), tables_for(runner, [3, 1])
    runner.run([Chunk(theirs[:7], 0, their_blocks, 0), Chunk(ours[:_CUT], 0, our_blocks, 0, images)])
    logits = runner.run([Chunk(theirs[7:], 7, their_blocks, 0), Chunk(ours[_CUT:], _CUT, our_blocks, _LENGTH - _CUT)])
    encode_sample(runner)  # so that a broken vision encoder fails here, not in a request
    error_share = float(np.abs(logits[-1] - expected).max() / expected.std())
    log.debug("The paged graph differs from the stateful one by %.2g of the logits' spread", error_share)
    return "" if error_share <= _TOLERANCE else "its paged graph disagrees with its stateful one"


def run_stateful(compiled: ov.CompiledModel, rows: dict[str, NDArray[np.generic]], length: int) -> list[Floats]:
    """All outputs for a new sequence. `rows` are the paged graph's inputs, which have no batch axis."""
    rows = {**rows, "position_ids": np.arange(length), "attention_mask": np.ones(length, np.int64)}
    inputs: dict[str, NDArray[np.generic]] = {"beam_idx": np.zeros(1, np.int32)}
    for port in compiled.inputs:
        for name in port.get_names() & rows.keys():
            width = rows[name].shape[rows[name].ndim + 2 - len(port.get_partial_shape()) :]
            inputs[name] = rows[name].reshape(1, length, *width)
    return list(compiled.create_infer_request().infer(inputs).to_tuple())
