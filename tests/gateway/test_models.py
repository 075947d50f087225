"""Several models over HTTP."""

import json
from datetime import UTC, datetime

import ollama
import openai
import pytest
from websockets.sync.client import connect

from tests.client.standins import ABSENT, FAILED, hosted

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["one service", "two services"])
def http(rig, request):
    models = hosted("a", aliases=["ay"]), hosted("org/b:1", vision=True), hosted("lazy", ABSENT)
    for group in [models] if request.param == "one service" else [models[:1], models[1:]]:
        rig.serve(*group)
    return rig.gateway()


def seen(rig, method):
    return [request for service in rig.serve for request, _ in service.seen(method)]


def test_every_dialect_gets_the_model_that_it_names(http):
    sdk, client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-"), ollama.Client(str(http.base_url))
    with connect(f"ws://127.0.0.1:{http.base_url.port}/ws/autocomplete", proxy=None) as socket:
        for name, model in {"org/b:1": "org/b:1", "": "a", "org/b:1:latest": "org/b:1", "ay": "a"}.items():
            assert sdk.chat.completions.create(model=name, messages=HI).model == model
            assert not name or client.chat(name, HI).message.content == model
            assert http.get(f"/v1/models/{name or 'a'}").json()["id"] == model
            assert http.get("/props", params={"model": name}).json()["model_alias"] == model
            assert http.get("/health/telemetry", params={"model": name}).json()["picture_ms_per_token"] == len(model)
            *_, done, _ = http.post("/chat", json={"message": "Hi", "model": name}).text.strip().split("\n\n")
            assert json.loads(done.removeprefix("data: "))["model"] == model
            socket.send(json.dumps({"context": "Hi", "model": name}))
            assert json.loads(socket.recv(10)) == {"suggestion": model}
        socket.send(json.dumps({"context": "Hi", "model": "nope"}))
        assert "org/b:1" in json.loads(socket.recv(10))["error"]
    assert http.get("/v1/models/ay:entropy").json()["id"] == "a:entropy"


def test_an_unknown_name_is_a_404_that_lists_the_known_ones(http):
    body = {"model": "nope", "messages": HI, "message": "Hi"}
    detailed = [
        http.post(path, json=body | {"stream": s}) for path in ("/v1/chat/completions", "/chat") for s in (0, 1)
    ]
    detailed += map(http.get, ("/v1/models/nope", "/props?model=nope", "/health/telemetry?model=nope"))
    for response in detailed:
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
        assert "a, ay, org/b:1, lazy" in response.json()["error"]["message"]
    for path, fields in ("/api/chat", body), ("/api/generate", body), ("/api/show", body), ("/api/show", {"name": "x"}):
        response = http.post(path, json=fields)
        assert (response.status_code, "a, ay, org/b:1, lazy" in response.json()["error"]) == (404, True)


def test_the_lists(http, rig):
    rig.serve[0].models[0].expires_at.FromDatetime(expiry := datetime(2040, 1, 2, tzinfo=UTC))
    client, ids = ollama.Client(str(http.base_url)), ["a", "a:entropy", "org/b:1", "org/b:1:entropy", "lazy"]
    assert [one["id"] for one in http.get("/v1/models").json()["data"]] == ids
    assert [one.model for one in client.list().models] == ids
    first, second = client.ps().models
    assert (first.model, first.expires_at, second.model, second.expires_at.year) == ("a", expiry, "org/b:1", 9999)
    assert [len(one["loaded_instances"]) for one in http.get("/api/v1/models").json()["models"]] == [1, 1, 1, 1, 0]
    states = [("a", "ready"), ("org/b:1", "ready"), ("lazy", "absent")]
    assert [(one["name"], one["state"]) for one in http.get("/health").json()["models"]] == states
    replicas = http.get("/pool/status").json()["replicas"]
    assert [(one["name"], one["state"]) for replica in replicas for one in replica["models"]] == states
    stats = http.get("/stats").json()
    assert (stats["totals"]["generated_tokens"], stats["models"]["lazy"]["generated_tokens"]) == (15, 5)
    assert 'vinotap_generated_tokens_total{model="lazy"' in http.get("/metrics").text
    assert http.get("/v1/models/lazy").json()["context_length"] is None
    assert not seen(rig, "Tokenize")


def test_show_loads_a_model_that_was_never_loaded(http, rig):
    client = ollama.Client(str(http.base_url))
    assert client.show("org/b:1").capabilities == ["completion", "vision"]
    assert http.post("/api/show").json()["capabilities"] == ["completion"]
    assert [client.show("lazy:latest").modelinfo["llama.context_length"] for _ in range(2)] == [512, 512]
    assert [request.model for request in seen(rig, "Tokenize")] == ["lazy"]


def test_keep_alive(http, rig):
    durations = {"5m": 300, "1h30m": 5400, "-1": -1, "0": 0, "-1m": -60, "1.5s": 1.5, "250ms": 0.25, 7: 7, -1.5: -1.5}
    for given in (*durations, 1e-7, 1e20, None):
        assert http.post("/api/chat", json={"messages": HI, "keep_alive": given}).status_code == 200
    *timed, untimed = seen(rig, "Generate")
    assert [request.keep_alive_seconds for request in timed] == [*durations.values(), 1e-7, 1e20]
    assert not untimed.HasField("keep_alive_seconds")
    for bad in ("soon", "", "5 m", "1h30", "m", "nan", "9" * 400, True, [1], {}):
        response = http.post("/api/chat", json={"messages": HI, "keep_alive": bad})
        assert (response.status_code, "keep_alive" in response.json()["error"]) == (400, True)


def test_an_empty_request_loads_or_unloads(http, rig):
    client = ollama.Client(str(http.base_url))
    assert (client.generate("lazy", keep_alive="1m").done_reason, len(client.ps().models)) == ("load", 3)
    assert [request.keep_alive_seconds for request in seen(rig, "LoadModel")] == [60]
    reply = client.chat("ay", keep_alive=0)
    assert (reply.model, reply.done_reason, len(client.ps().models)) == ("a", "unload", 2)
    rig.serve[-1].denies = True
    assert [client.generate("lazy", keep_alive=time).done_reason for time in (0, 5)] == ["load", "load"]
    assert len(client.ps().models) == 2


@pytest.mark.parametrize("older", [False, True])
def test_with_one_model_any_name_and_any_keep_alive_is_served(rig, older):
    rig.serve("a", older=older)
    client = ollama.Client(str((http := rig.gateway()).base_url))
    assert client.chat("any", HI, keep_alive="soon").model == http.get("/v1/models/any").json()["id"] == "a"
    assert client.generate("any", keep_alive=0).done_reason == "load"
    assert [one.model for one in client.ps().models] == ["a"]
    assert client.show("any").details.family == "llama"
    assert http.get("/health").json()["models"] == [{"name": "a", "task": "generate", "state": "ready", "detail": None}]
    assert not seen(rig, "UnloadModel")


def test_why_a_model_failed_is_told_only_to_a_caller_with_a_key(rig):
    rig.serve("a", hosted("b", FAILED, detail="/srv/b is broken"))
    http, key = rig.gateway(keys=["ann"]), {"authorization": "Bearer ann"}
    health = http.get("/health")
    failed = {"name": "b", "task": "generate", "state": "failed", "detail": None}
    assert (health.status_code, health.json()["models"][1]) == (200, failed)
    for path in ("/health", "/pool/status"):
        assert "/srv/b is broken" in http.get(path, headers=key).text
    response = http.post("/v1/completions", json={"model": "b", "prompt": "Hi"}, headers=key)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "model_failed")


def test_a_model_whose_replica_is_down_is_a_503(rig):
    rig.serve("a"), rig.serve("b")
    (http := rig.gateway()).get("/health")
    rig.serve[1].stop()
    assert [http.post("/v1/completions", json={"model": m, "prompt": "Hi"}).status_code for m in "ab"] == [200, 503]
    assert [one["state"] for one in http.get("/health").json()["models"]] == ["ready", "unavailable"]
    assert [one["name"] for one in http.get("/api/ps").json()["models"]] == ["a"]
