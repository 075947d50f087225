"""What worked with the first release works now. That release's own code says what it offered."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest

from tests.support.api import chat_events
from tests.support.pictures import number_png
from tests.support.release import released_code
from tests.support.servers import Server, environment
from tests.support.valkey import Valkey
from vinotap_service.cli.main import parse
from vinotap_service.config.flags import FLAGS
from vinotap_service.config.sources import read_settings

RELEASED_FLAGS = """
import json
from vinotap_service.cli.settings import FLAGS, Settings
print(json.dumps({name: [flag.commands, getattr(Settings(), name)] for name, flag in FLAGS.items()}, default=str))
"""

# Uses every method of the client. The turns are stored by the first run, and repeated by the second.
RELEASED_CLIENT = """
import asyncio, json, sys
import vinotap
from google.protobuf.json_format import MessageToDict
from vinotap.v1.generation_pb2 import AutocompleteRequest

assert not hasattr(vinotap.Client, "load_model")
client, greedy = vinotap.Client(sys.argv[1]), {"max_tokens": 6, "temperature": 0, "model": "any"}
question = [vinotap.system("Be brief."), vinotap.user(vinotap.image(sys.argv[2], "low"), "What is this? é")]
calling = {"tools": [vinotap.tool("clock")], "tool_choice": {"name": "clock"}, "max_tokens": 40}
turns = [(question, {}), ([vinotap.user("Time?")], calling), ([vinotap.user("Why?")], {"enable_thinking": True})]
replies = [
    client.generate_unary(messages, conversation_id="kept", turn_id=str(number), **greedy | options)
    for number, (messages, options) in enumerate(turns)
]
stored = client.conversation("kept")
stored.conversation.ClearField("idle_seconds")
client.generate_unary([vinotap.user("Hi")], conversation_id="gone", **greedy)
try:
    client.generate_unary("Hi", top_p=2)
except vinotap.VinotapError as error:
    refusal = [error.code.name, error.reason, error.field, error.message]

async def unary():
    async with vinotap.AsyncClient(sys.argv[1]) as other:
        return (await other.generate_unary("Hi", **greedy)).choices[0].text

print(json.dumps({
    "repeated": [reply.turn.repeated for reply in replies],
    "replies": [MessageToDict(reply.choices[0]) for reply in replies],
    "stored": MessageToDict(stored),
    "deleted": client.delete_conversation("gone"),
    "listed": [one.id for one in client.conversations().conversations],
    "streamed": [event.WhichOneof("event") for event in client.generate("Hi", **greedy | {"max_tokens": 0})],
    "text": asyncio.run(unary()),
    "tokens": client.detokenize(client.tokenize(question)),
    "suggested": [one.suggestion for one in client.autocomplete([AutocompleteRequest(context="One, two")])],
    "models": [[one.id, one.context_length, one.vision, len(one.digest)] for one in client.models()],
    "status": [client.is_serving(), client.status().state, client.status().model.id, client.status().load.max_requests],
    "ranks": [one.rank for one in client.telemetry().ranks],
    "counted": [bool(client.stats().recent), "vinotap_generated_tokens" in {one.name for one in client.metrics()}],
    "refusal": refusal,
}))
"""

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": False}
POSTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi"},
    "/api/chat": CHAT,
    "/api/generate": {"prompt": "Hi", "stream": False, "keep_alive": "never mind"},
    "/api/show": {"model": "any"},
    "/chat/reset": {"session_id": "absent"},
}


def run_released(program, *arguments):
    command, variables = [sys.executable, "-c", program, *map(str, arguments)], environment(PYTHONPATH=released_code())
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_released_flag_and_variable_is_taken_by_its_commands_and_keeps_its_default(monkeypatch):
    released = run_released(RELEASED_FLAGS)
    assert read_settings("serve", {}).models[0].options.model == released.pop("model")[1]
    assert len(released) >= 80
    for name, (commands, default) in released.items():
        assert json.loads(json.dumps(FLAGS[name].default, default=str)) == default, name
        assert set(commands) <= FLAGS[name].commands, name
        flag = [f"--{name.replace('_', '-')}", *["1"] * (default is not False)]
        assert parse([commands[-1], *flag])[1] == {name: "true" if default is False else "1"}
    monkeypatch.setenv("VINOTAP_MODEL", "a folder, with a comma")
    assert [model.name for model in read_settings("serve", {}).models] == ["a folder, with a comma"]


def keys_in(value, path=""):
    if isinstance(value, list):
        return set().union(*(keys_in(item, path) for item in value))
    items = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys_in(item, f"{path}.{key}") for key, item in items))


def http_surface(server, released=None):
    """Each route, each field of its answer, and each metric's name and type, but no route that `released` lacks."""
    routes = {
        (method, path) for path, one in server.http.get("/openapi.json").json()["paths"].items() for method in one
    }
    routes &= released or routes
    surface = routes | set(re.findall(r"^# TYPE .*", server.http.get("/metrics").text, re.MULTILINE))
    for method, path in routes - {("get", "/metrics"), ("post", "/chat")}:
        url = path.replace("{name}", "any") + "?session_id=kept" * (method == "get")
        response = server.http.request(method, url, json=POSTS[path] if method == "post" else None)
        surface |= {(method, path, response.status_code, key) for key in keys_in(response.json())}
    return surface


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_the_released_client_routes_and_metrics_work_and_the_released_store_opens_whole(tiny, tmp_path, kind):
    (tmp_path / "image.png").write_bytes(number_png(7))
    seen = []
    with Valkey(tmp_path) if kind == "valkey" else nullcontext() as valkey:
        store = ("--store", valkey.url) if valkey else ("--data-dir", tmp_path / "data")
        for code in (released_code(), None):
            with Server(tiny("gemma4").export, *store, "--max-tokens", 4, PYTHONPATH=code) as server:
                said = run_released(RELEASED_CLIENT, server.ready().target, tmp_path / "image.png")
                seen.append(
                    (said, http_surface(server, seen[0][1] if seen else None), len(server.client.status().models))
                )
                more = None if code else chat_events(server, "Go on", session_id="kept")[-1]
    (before, offered, old_models), (now, offers, new_models) = seen
    assert (old_models, new_models) == (0, 1)  # so the first really was the release
    assert (before.pop("repeated"), now.pop("repeated")) == ([False] * 3, [True] * 3)
    assert now == before
    assert len(before["stored"]["turns"]) == 3
    assert len(offered) > 200
    assert offered - offers == set()
    assert (more["turn"], more["dropped_turns"]) == (4, 0)
