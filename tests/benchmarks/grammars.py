"""Decoding under a grammar, against free decoding."""

from tests.benchmarks.load import stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import json_schema, user
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server

NEW_TOKENS = 64
# Long strings: nearly every token needs a mask and none is forced, which is a grammar's worst case.
STORY = {"type": "array", "items": {"type": "string", "minLength": 80}, "minItems": 50}
_FIELDS = {"name": {"type": "string"}, "country": {"type": "string"}, "length_km": {"type": "integer"}}
_RIVER = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
_ANSWERS = {
    "free text": ("Tell a long story, as a JSON list of paragraphs.", STORY),
    "unique records": (
        "List 50 rivers in JSON, each with its name, country and length_km.",
        {"type": "array", "items": _RIVER, "minItems": 50, "uniqueItems": True},
    ),
}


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


def one_stream(field, rounds, new_tokens=NEW_TOKENS):
    """The rate after the first token, without speculation. The free reply has the same prompt, and they take turns."""
    for name, (question, schema) in _ANSWERS.items():
        section(f"{field.heading}: one stream under a schema of {name}")
        body = {"messages": [user(question)], "max_tokens": new_tokens}
        options = {"free": {"ignore_eos": True}, "held to the schema": {"response_format": json_schema(schema)}}
        rates = {kind: [] for kind in options}
        for index in range(rounds + 1):
            for kind in sorted(options, reverse=index % 2):
                result = stream(field.plain.server, **body, **options[kind])
                assert result.usage["completion_tokens"] == new_tokens
                rates[kind] += [result.rate] if index else []  # the first round compiles the grammar
        for kind, values in rates.items():
            show(kind, values, "tokens/s")
        show_ratio("share of the free speed", rates["held to the schema"], rates["free"])
