"""Saves the logits after every token of some passages: score_llama_cpp.py MODEL TARGET < PASSAGES."""

import json
import sys

import numpy as np
from contexts import Context, load

passages = json.load(sys.stdin)
context = Context(load(sys.argv[1]), 1, len(passages[0]))
np.save(sys.argv[2], [context.run([tokens], len(tokens)).copy() for tokens in passages])
