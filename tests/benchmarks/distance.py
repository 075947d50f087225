"""What quantization costs: the size of the weights, and how far their predictions are from transformers' in float32."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks import prompts
from tests.benchmarks.contenders import FOLDER, output_of, peer_command
from tests.benchmarks.field import ISA_LIMITS
from tests.benchmarks.race import LLAMA_CPP, OURS
from tests.benchmarks.report import section, show, show_ratio
from tests.support.needs import ROOT
from tests.support.servers import environment

_PASSAGES, _LENGTH = 3, 512
TITLE = f"distance from float32, over {_PASSAGES * (_LENGTH - 1):,} tokens of Python's manual"


def distances(reference, logits, passages):
    """The mean KL divergence from the reference in nats, and the ratio of the two perplexities."""
    divergences, surprises = [], []
    for expected, found, tokens in zip(reference, logits, passages, strict=True):
        expected, found = _log_softmax(expected[:-1]), _log_softmax(found[:-1])
        gap = expected - found
        divergences.append((np.exp(expected) * gap).sum(axis=1))
        surprises.append(gap[np.arange(len(gap)), tokens[1:]])
    return float(np.mean(divergences)), float(np.exp(np.mean(surprises)))


def _log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def passages_for(model):
    return np.reshape(prompts.prose(model, _PASSAGES * _LENGTH), (_PASSAGES, _LENGTH)).tolist()


def _logits(command_for, passages, keep_as=None):
    """`command_for` takes the file to write. Logits that no change to vinotap affects are kept, by name and tokens."""
    tokens = json.dumps(passages)
    kept = FOLDER / f"{keep_as}-{hashlib.sha256(tokens.encode()).hexdigest()[:8]}.npy"
    if not kept.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            output_of(**command_for(written := Path(folder, "logits.npy")), input=tokens)
            if not keep_as:
                return np.load(written)
            written.rename(kept)
    return np.load(kept, mmap_mode="r")


def _own_command(model, weights, **limits):
    command = [sys.executable, "-m", "tests.benchmarks.logits", model, weights]
    return lambda target: {"args": [*command, target], "env": environment(**limits), "cwd": ROOT, "text": True}


def reference_logits(model, passages):
    return _logits(_own_command(model, "float32"), passages, f"{model.replace('/', '--')}-float32")


def llama_cpp_logits(gguf_file, passages):
    """From the native build for either instruction set: the two differ only in the order of their sums."""
    return _logits(lambda target: peer_command("score_llama_cpp", gguf_file, target), passages, gguf_file.stem)


def from_float32(field, rounds):
    passages, own = passages_for(field.model), _own_command(field.model, field.weights, **ISA_LIMITS[field.isa])
    sizes = {OURS: field.weight_bytes, LLAMA_CPP: field.gguf_file.stat().st_size}
    reference = reference_logits(field.model, passages)
    logits = {OURS: _logits(own, passages), LLAMA_CPP: llama_cpp_logits(field.gguf_file, passages)}
    show_distances(
        field.heading, {name: (sizes[name], *distances(reference, logits[name], passages)) for name in sizes}
    )


def show_distances(heading, figures):
    """`figures` has each one's bytes, KL divergence and ratio of perplexities."""
    section(f"{heading}: {TITLE}")
    for name, (size, divergence, perplexity) in figures.items():
        show(f"{name}: size", [size / 1e6], "MB")
        show(f"{name}: KL divergence", [divergence], "nats")
        show(f"{name}: perplexity / float32's", [perplexity], "times")
    for label, ours, theirs in zip(("size", "KL divergence"), figures[OURS], figures[LLAMA_CPP], strict=False):
        show_ratio(f"{label}, {OURS} / {LLAMA_CPP}", [ours], [theirs])
