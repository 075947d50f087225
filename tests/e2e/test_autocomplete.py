import json
import threading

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


def test_the_socket_obeys_the_origin_rules(cramped_server):
    for origin in (cramped_server.url, "https://app.example"):
        with socket_to(cramped_server, origin=origin) as socket:
            assert exchange(socket, {"type": "ping"}) == {"type": "pong"}
    with pytest.raises(InvalidStatus, match="403"):
        socket_to(cramped_server, origin="https://other.example")
