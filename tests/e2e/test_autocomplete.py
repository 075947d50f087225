import json
import re
import threading
from contextlib import ExitStack, closing

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.models import PROSE
from vinotap.v1.generation_pb2 import AutocompleteRequest


def socket_to(server, **options):
    return connect(f"ws://127.0.0.1:{server.http_port}/ws/autocomplete", proxy=None, **options)


def exchange(socket, message):
    socket.send(message if isinstance(message, str | bytes) else json.dumps(message))
    return json.loads(socket.recv(60))


def complete(server, context, **fields):
    [response] = server.client.autocomplete([AutocompleteRequest(context=context, **fields)])
    return response


@pytest.mark.parametrize(
    ("context", "start"),
    [
        ("The capital of France is Par", "is"),
        ("The capital of France is", " "),
        ("Monday, Tuesday, Wednesday, ", "Thursday"),
        ("Monday, Tuesday, Wednesday, Thurs", "day"),
        ("Thank you very mu", "ch"),
        ("Unfortunatel", "y"),
    ],
)
def test_a_suggestion_can_be_appended_as_it_is(text_server, context, start):
    assert complete(text_server, context).suggestion.startswith(start)


@pytest.mark.parametrize(
    "context", [*(PROSE[:end] for end in (90, 205, 333)), "a\n", "x <|im_end|>", "\U0001f422", "f(/[", "\t\0"]
)
def test_it_ends_with_its_line_or_sentence_and_repeats_nothing(text_server, context):
    response = complete(text_server, context, max_tokens=500)
    assert response.WhichOneof("result") == "suggestion"
    assert not re.search(r"\n|[.!?] |\ufffd", response.suggestion)
    assert len(text_server.client.tokenize(response.suggestion)) <= 31  # one more for a word that it finishes


def test_max_tokens_counts_only_what_is_suggested(text_server):
    assert complete(text_server, "Monday, Tuesday, Wednesday, Thurs", max_tokens=2).suggestion == "day,"


def test_a_long_document_keeps_its_cached_prefix_while_typing(text_server):
    usages = [complete(text_server, PROSE[:end], max_tokens=1).usage for end in range(13_000, 13_200, 10)]
    assert all(512 <= usage.prompt_tokens <= 1024 for usage in usages)
    assert sum(usage.prompt_tokens - usage.cached_tokens > 40 for usage in usages[1:]) <= 1


def test_a_context_past_the_limit_on_text_is_refused_and_the_stream_stays_open(text_server):
    refused = threading.Event()

    def requests():
        yield AutocompleteRequest(context="a " * (2**22 + 1))
        refused.wait(60)
        yield AutocompleteRequest(context="Thank you very mu", max_tokens=1)

    answers = text_server.client.autocomplete(requests())
    assert "--max-text-mb" in next(answers).failure.message
    refused.set()
    assert next(answers).suggestion == "ch"


def test_the_socket(text_server):
    with socket_to(text_server) as socket:
        assert exchange(socket, {"type": "ping"}) == {"type": "pong"}
        for bad in ("{", "[]", b"\xff", "{}", {"context": 5}, {"context": "Hi", "max_tokens": 0}):
            assert list(exchange(socket, bad)) == ["error"]
        assert exchange(socket, {"context": ""}) == {"suggestion": ""}
        socket.send(json.dumps({"context": PROSE[20_000:24_000], "id": "older"}))
        assert exchange(socket, {"context": "Thank you very mu", "max_tokens": 1, "id": 0}) == {
            "suggestion": "ch",
            "id": 0,
        }
        assert exchange(socket, {"type": "ping"}) == {"type": "pong"}
    text_server.assert_serving()


def test_it_is_served_though_the_queue_and_the_cache_are_full(cramped_server):
    with ExitStack() as calls:
        for letter in "abcd":
            next(calls.enter_context(closing(cramped_server.client.generate(f" {letter}" * 300, ignore_eos=True))))
        assert complete(cramped_server, "Thank you very mu", max_tokens=1).suggestion == "ch"
    cramped_server.assert_serving()


def test_the_socket_obeys_the_origin_rules(cramped_server):
    for origin in (cramped_server.url, "https://app.example"):
        with socket_to(cramped_server, origin=origin) as socket:
            assert exchange(socket, {"type": "ping"}) == {"type": "pong"}
    with pytest.raises(InvalidStatus, match="403"):
        socket_to(cramped_server, origin="https://other.example")
