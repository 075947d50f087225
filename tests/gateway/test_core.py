"""What all dialects share: keys, the shapes of errors, limits, and options that come from the proto."""

import ast
import json
from pathlib import Path

import grpc
import pytest
from fastapi import APIRouter
from websockets.sync.client import connect

import vinotap_gateway
from vinotap import VinotapError, metadata
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway import app
from vinotap_gateway.core.dialect import Dialect
from vinotap_gateway.core.fields import scalar_fields
from vinotap_gateway.dialects.openai.requests import ChatBody

HI = {"role": "user", "content": "Hi"}
LONG = "é" * (2**19 + 1)
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": "data:,"}


def test_a_new_dialect_brings_its_own_key_and_error_shape(rig, monkeypatch):
    router = APIRouter()

    @router.get("/v1/new")
    async def refuse():
        raise VinotapError("No.", grpc.StatusCode.PERMISSION_DENIED, "PERMISSION_DENIED")

    def key_of(request):
        return f"Bearer {request.headers.get('x-key')}"

    new = Dialect([router], ("/v1/new",), lambda error: {"oops": error.code}, key_of)
    monkeypatch.setattr(app, "DIALECTS", (*app.DIALECTS, new))
    rig.serve("a")
    http = rig.gateway(keys=["ann"])
    refused = http.get("/v1/new", headers={"x-key": "ann"})
    assert (refused.status_code, refused.json()) == (403, {"oops": "permission_denied"})
    assert http.get("/v1/new", headers={"authorization": "Bearer ann"}).json() == {"oops": "invalid_api_key"}
    for path, shape in {"/v1/absent": dict, "/absent": dict, "/api/absent": str, "/api/v1/models": str}.items():
        assert type(http.get(path).json()["error"]) is shape


def test_no_dialect_is_imported_by_the_core_or_by_another():
    root = Path(vinotap_gateway.__file__).parent
    for path in (*root.glob("core/*.py"), *root.glob("dialects/*/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vinotap_gateway.dialects"):
                assert node.module.split(".")[2:3] == [path.parent.name], path


def test_the_service_is_told_the_tenant_and_whether_it_is_an_operator(rig):
    service, http = rig.serve("a"), rig.gateway(keys=["ann", "root"])
    for key in ("ann", "root"):
        headers = {"authorization": f"Bearer {key}", metadata.OPERATOR: "true", metadata.REQUEST_ID: f"id-{key}"}
        http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers)
    names = metadata.TENANT, metadata.OPERATOR, metadata.REQUEST_ID
    told = [tuple(map(given.get, names)) for _, given in service.seen("Generate")]
    assert told == [("ann", None, "id-ann"), ("root", "true", "id-root")]


def test_every_dialect_is_held_to_the_limits_before_the_service_is_called(rig):
    service, http = rig.serve("a"), rig.gateway()
    for path, body, flag in (
        ("/v1/completions", {"prompt": LONG}, "--max-text-mb"),
        ("/v1/completions", {"prompt": [1] * 10_001}, "--max-values"),
        ("/v1/completions", {"prompt": "Hi", "stop": list("abc")}, "--max-stop-strings"),
        ("/v1/chat/completions", {"messages": [HI] * 4}, "--max-messages"),
        ("/v1/chat/completions", {"messages": [HI], "tools": [TOOL] * 2}, "--max-tools"),
        ("/v1/chat/completions", {"messages": [{**HI, "content": [IMAGE] * 3}]}, "--max-images"),
        ("/api/generate", {"prompt": LONG}, "--max-text-mb"),
        ("/api/generate", {"prompt": "Hi", "options": {"stop": list("abc")}}, "--max-stop-strings"),
        ("/api/chat", {"messages": [{**HI, "images": ["AA"] * 3}]}, "--max-images"),
        ("/chat", {"message": LONG}, "--max-text-mb"),
        ("/chat", {"message": "Hi", "images": ["data:,"] * 3}, "--max-images"),
    ):
        response = http.post(path, json=body)
        assert (response.status_code, flag in response.text) == (400, True), (path, flag)
    with connect(f"ws://127.0.0.1:{http.base_url.port}/ws/autocomplete", proxy=None) as socket:
        socket.send(json.dumps({"context": LONG}))
        assert "--max-text-mb" in json.loads(socket.recv(10))["error"]
    assert service.calls == []
    assert http.post("/chat", json={"message": "Hi", "images": [f"data:,{LONG}"]}).status_code == 200


@pytest.mark.parametrize(
    "name", scalar_fields(GenerateRequest.DESCRIPTOR, {"prompt", "prediction", "keep_alive_seconds"})
)
def test_each_scalar_of_the_proto_is_an_option_of_the_openai_api(name):
    value = type(getattr(GenerateRequest(), name))(1)
    assert getattr(ChatBody.model_validate({"messages": [], name: value}).to_proto(), name) == value
    assert name not in [field.name for field, _ in ChatBody(messages=[]).to_proto().ListFields()]


def test_caps_and_seeds_keep_their_wider_ranges():
    request = ChatBody(messages=[], top_k=2**40, seed=2**64 - 1, keep_alive_seconds=0).to_proto()
    assert (request.top_k, request.seed, request.HasField("keep_alive_seconds")) == (2**31 - 1, -1, False)
