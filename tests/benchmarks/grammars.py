"""Decoding under a grammar, against free decoding."""

from tests.benchmarks.load import stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import json_schema, user
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server

NEW_TOKENS = 64
# Long strings: nearly every token needs a mask and none is forced, which is a grammar's worst case.
STORY = {"type": "array", "items": {"type": "string", "minLength": 80}, "minItems": 50}


def against_free(rounds):
    with Server(TEXT_MODEL, "--speculation", "false") as server:

        def speed(streams, **options):
            bodies = [
                {"messages": [user(f"Tell story {index}.")], "max_tokens": NEW_TOKENS, **options}
                for index in range(streams)
            ]
            seconds, results = stream_together(server, bodies)
            assert all(result.usage["completion_tokens"] == NEW_TOKENS for result in results)
            return streams * NEW_TOKENS / seconds

        server.ready()
        for streams in (1, 16):
            section(f"{TEXT_MODEL}, {streams} at once, {NEW_TOKENS} tokens each")
            pairs = [
                (speed(streams, ignore_eos=True), speed(streams, response_format=json_schema(STORY)))
                for _ in range(rounds + 1)
            ]
            free, held = zip(*pairs[1:], strict=True)
            show("free", free, "tokens/s")
            show("held to a schema", held, "tokens/s")
            show_ratio("share of the free speed", held, free)
