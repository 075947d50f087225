"""llama.cpp's own batched decoding, greedy, with no server, tokenizer or text in the way: its best case."""

import os
import sys

import llama_cpp as llama
import numpy as np
from wire import serve

STREAMS, CONTEXT, BATCH = 16, 2048, 2048

llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
settings = llama.llama_context_default_params()
settings.n_seq_max, settings.n_ctx, settings.n_batch = STREAMS, STREAMS * CONTEXT, BATCH
settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
context = llama.llama_init_from_model(model, settings)
batch = llama.llama_batch_init(BATCH, 0, 1)
cached = [[] for _ in range(STREAMS)]


def extend(additions):
    """Appends tokens to some streams in one step, and returns the likeliest next token of each."""
    row, last_rows = 0, []
    for stream, tokens in additions.items():
        for token in tokens:
            batch.token[row], batch.pos[row], batch.logits[row] = token, len(cached[stream]), False
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            cached[stream].append(token)
            row += 1
        batch.logits[row - 1] = True
        last_rows.append(row - 1)
    batch.n_tokens = row
    assert llama.llama_decode(context, batch) == 0
    logits = (np.ctypeslib.as_array(llama.llama_get_logits_ith(context, row), [vocabulary]) for row in last_rows)
    return [int(row.argmax()) for row in logits]


def generate(prompts, new_tokens, on_token):
    replies = []
    for stream, prompt in enumerate(prompts):
        kept = len(os.path.commonprefix([cached[stream], prompt[:-1]]))  # noqa: RUF071
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), stream, kept, -1)
        del cached[stream][kept:]
        replies.append(extend({stream: prompt[kept:]}))
        on_token()
    for _ in range(new_tokens - 1):
        for reply, token in zip(replies, extend({i: reply[-1:] for i, reply in enumerate(replies)}), strict=True):
            reply.append(token)
    return replies


serve(generate)
