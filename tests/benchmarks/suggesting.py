"""A suggestion after one more word of a long document, through the WebSocket."""

import json
import time
from contextlib import ExitStack

from websockets.sync.client import connect

from tests.benchmarks.load import background_streams, stream
from tests.benchmarks.report import section, show, show_ratio
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.servers import Server
from vinotap.v1.generation_pb2 import AutocompleteRequest

TOKENS = 20
# A list has no full stop, so each suggestion runs to its 20 tokens.
ENDING = " The values so far are 101, 102, 103, 104,"


def after_one_more_word(rounds):
    document = " ".join(PROSE.split()[:2000]) + ENDING
    # Without speculation, which would flatter a list.
    with Server(TEXT_MODEL, "--speculation", "false") as server, ExitStack() as stack:
        socket = stack.enter_context(connect(f"ws://127.0.0.1:{server.ready().http_port}/ws/autocomplete", proxy=None))

        def suggest():
            start = time.perf_counter()
            socket.send(json.dumps({"context": document, "max_tokens": TOKENS}))
            suggestion, seconds = json.loads(socket.recv())["suggestion"], time.perf_counter() - start
            assert len(server.client.tokenize(suggestion)) >= TOKENS - 1, suggestion
            return seconds

        suggest()
        [answer] = server.client.autocomplete([AutocompleteRequest(context=document)])
        window = server.client.tokenize(document)[-answer.usage.prompt_tokens :]
        rows = []
        for number in range(105, 105 + 2 * rounds, 2):
            alone = TOKENS / stream(server, prompt=window, max_tokens=TOKENS + 1, ignore_eos=True).rate
            document += f" {number},"
            idle = suggest()
            document += f" {number + 1},"
            with background_streams(server, 8):
                rows.append((alone, idle, suggest()))
            server.wait_until_idle()
    alone, idle, busy = zip(*rows, strict=True)
    section("135M, a suggestion of 20 tokens in a document of 2,000 words")
    show("generating 20 tokens alone, at the same length", alone, "s")
    show("the suggestion", idle, "s")
    show("the suggestion, with 8 streams running", busy, "s")
    show_ratio("as long as its tokens alone", idle, alone)
    show_ratio("the same with 8 streams", busy, alone)
