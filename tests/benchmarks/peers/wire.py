"""How a peer is driven: each line of input is a piece of work, and each line of output its result."""

import json
import os
import sys
import time


def serve(generate, instructions=""):
    """`generate` takes the work's fields and a function to call at the first token. It returns the new tokens."""
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints
    print(json.dumps({"instructions": instructions}), file=results, flush=True)
    for line in sys.stdin:
        work, firsts, start = json.loads(line), [], time.perf_counter()
        tokens = generate(**work, on_token=lambda firsts=firsts: firsts.append(time.perf_counter()))
        result = {"first": firsts[0] - start, "total": time.perf_counter() - start, "tokens": sum(map(len, tokens))}
        print(json.dumps(result), file=results, flush=True)
