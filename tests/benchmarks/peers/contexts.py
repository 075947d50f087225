"""llama.cpp's C API, as far as the scripts beside this one need it."""

import ctypes
import os
from pathlib import Path

import llama_cpp as llama
import numpy as np

_BATCH = 2048


def load(path):
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model, f"llama.cpp cannot load {path}"
    return model


def instructions():
    features = llama.llama_print_system_info().decode().partition(":")[2].split("|")
    return " ".join(one.split()[0] for one in features if one.strip().startswith(("AVX", "AMX", "NEON", "SVE")))


class Context:
    """A KV cache for some streams, and the tokens that it holds."""

    def __init__(self, model, streams, length, flash_attention=True):
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx, settings.n_batch = streams, streams * length, _BATCH
        if not flash_attention:
            settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama.llama_init_from_model(model, settings)
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._length = length
        self._cached = [[] for _ in range(streams)]

    def run(self, sequences, rows=1):
        """The logits after each sequence's last `rows` tokens, valid until the next run. Cached prefixes are reused."""
        pending = []
        for stream, tokens in enumerate(sequences):
            kept = self._keep_prefix(stream, tokens[:-rows])
            pending += [(stream, at, tokens[at], at >= len(tokens) - rows) for at in range(kept, len(tokens))]
            self._cached[stream] = list(tokens)
        # Only the last batch keeps its logits, so the odd one goes first.
        for end in reversed(range(len(pending), 0, -_BATCH)):
            self._decode(pending[max(0, end - _BATCH) : end])
        shape = len(sequences) * rows, self._vocabulary
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)

    def save(self, path):
        tokens = (llama.llama_token * len(self._cached[0]))(*self._cached[0])
        assert llama.llama_state_seq_save_file(self._context, f"{path}.partial".encode(), 0, tokens, len(tokens))
        Path(f"{path}.partial").rename(path)

    def restore(self, path):
        tokens, count = (llama.llama_token * self._length)(), ctypes.c_size_t()
        read = llama.llama_state_seq_load_file(
            self._context, path.encode(), 0, tokens, len(tokens), ctypes.byref(count)
        )
        assert read, f"llama.cpp cannot read {path}"
        self._cached[0] = tokens[: count.value]

    def _keep_prefix(self, stream, tokens):
        cached = self._cached[stream]
        kept = len(cached) if cached == tokens else len(os.path.commonprefix([cached, tokens]))  # noqa: RUF071
        if kept < len(cached):
            llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), stream, kept, -1)
        return kept

    def _decode(self, rows):
        batch = self._batch
        for row, (stream, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
        batch.n_tokens = len(rows)
        assert llama.llama_decode(self._context, batch) == 0
