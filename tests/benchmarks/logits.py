"""Saves the logits after every token of some passages: logits.py MODEL float32|int8|int4 TARGET < PASSAGES.

It is a process of its own, so that the instruction set can be limited, and the memory is given back.
"""

import json
import sys

import numpy as np

from tests.support.models import checkpoint, load
from vinotap_service.engine.runner import Chunk, tables_for


def of_transformers(model, passages):
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(checkpoint(model), dtype=torch.float32)
    with torch.no_grad():
        return [reference(torch.tensor([tokens]), use_cache=False).logits[0].numpy() for tokens in passages]


def of_vinotap(model, passages, **options):
    """From the runner that a server would use, since the API gives only the 20 likeliest tokens."""
    length = len(passages[0])
    runner = load(model, max_context=length, **options).runner
    tables = tables_for(runner, list(range(-(-length // runner.block_size))))
    return [runner.run([Chunk(tokens, 0, tables, length)]).copy() for tokens in passages]


if __name__ == "__main__":
    (model, weights, target), passages = sys.argv[1:], json.load(sys.stdin)
    rows = of_transformers(model, passages) if weights == "float32" else of_vinotap(model, passages, weights=weights)
    np.save(target, rows)
