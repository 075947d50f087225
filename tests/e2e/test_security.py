"""Keys, tenants, TLS, hosts, and what the logs and traces hold."""

import json
import shutil
import ssl
import uuid
from contextlib import suppress
from dataclasses import replace

import grpc
import httpx
import pytest
import trustme
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import vinotap
from tests.support.api import chat_events
from tests.support.models import PROSE
from tests.support.servers import Handler, Server, free_port, http_server, run_vinotap, wait_for
from vinotap_gateway.app import create_app
from vinotap_service.cli.gateway import gateway_options
from vinotap_service.cli.security import read_keys
from vinotap_service.config.schema import Network, Security, Settings
from vinotap_service.keys import Keys

OPEN = {"/health", "/", "/ui/{name}", "grpc.health.v1.Health"}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


class Collector(Handler):
    def do_POST(self):
        self.server.seen.append(self.rfile.read(int(self.headers["content-length"])))
        self.reply(200)


@pytest.fixture(scope="module")
def guarded(tiny_export, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(
        "# Ours\r\nann:ann-key\r\n\r\nbob:bob-key", "utf-8-sig"
    )
    with http_server(Collector) as collector:
        flags = (
            "--api-key-file",
            keys,
            "--api-key",
            "lone-key",
            "--log-level",
            "debug",
            "--health-port",
            port := free_port(),
        )
        with Server(
            tiny_export,
            *flags,
            "--otlp-endpoint",
            f"http://127.0.0.1:{collector.server_port}",
            OTEL_BSP_SCHEDULE_DELAY=100,
        ) as server:
            server.keys, server.spans, server.health_url = keys, collector.seen, f"http://127.0.0.1:{port}"
            yield server.ready()


def routes_of(router):
    for route in router.routes:
        yield from routes_of(route.original_router) if hasattr(route, "original_router") else [route]


@pytest.mark.parametrize("key", [None, "wrong", "ann", "ann:ann-key"])
def test_every_route_needs_a_key(guarded, key):
    routes = [route for route in routes_of(create_app(gateway_options(Settings()), Keys())) if route.path not in OPEN]
    assert {"/chat", "/v1/completions", "/ws/autocomplete", "/docs"} <= {route.path for route in routes}
    for route in routes:
        for method in getattr(route, "methods", ()):
            assert guarded.http.request(method, route.path, headers=bearer(key)).status_code == 401, route
        if not hasattr(route, "methods"):
            with pytest.raises(InvalidStatus, match="401"):
                connect(guarded.url.replace("http", "ws") + route.path, additional_headers=bearer(key), proxy=None)
    statuses = [
        httpx.get(guarded.health_url + path, headers=bearer(key), trust_env=False).status_code
        for path in ("/health", "/metrics")
    ]
    assert [guarded.http.get("/health", headers=bearer(key)).status_code, *statuses] == [200, 200, 401]


class WithKey(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=list(bearer("ann-key").items())), requests)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_every_rpc_needs_a_key(guarded, key):
    with grpc.insecure_channel(guarded.target) as channel:
        reflected = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithKey()))
        pool = descriptor_pool.DescriptorPool(reflected)
        methods = [
            f"/{name}/{method.name}"
            for name in set(reflected.get_services()) - OPEN
            for method in pool.FindServiceByName(name).methods
        ]
        assert len(methods) >= 14
        for method in methods:
            with pytest.raises(grpc.RpcError) as caught:
                list(channel.unary_stream(method)(b"", metadata=list(bearer(key).items())))
            assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED, method
    assert guarded.client.is_serving()


def test_tenants_share_no_conversation_and_no_cache_and_keys_rotate(guarded):
    def turn(key):
        done = chat_events(guarded, PROSE[:600], bearer(key), session_id="same")[-1]
        return done["turn"], done["prefill_n"]

    assert turn("ann-key") == turn("bob-key") == turn("lone-key")
    guarded.http.post("/chat/reset", json={"session_id": "same"}, headers=bearer("bob-key"))
    guarded.keys.write_text("ann:ann-key\nann:newer-key")
    wait_for(lambda: guarded.http.get("/v1/models", headers=bearer("newer-key")).status_code == 200)
    assert turn("newer-key")[0] == 2
    assert guarded.http.get("/v1/models", headers=bearer("bob-key")).status_code == 401


def test_one_id_and_one_trace_follow_a_request_and_hold_nothing_that_it_said(guarded):
    secret, headers = uuid.uuid4().hex, {**bearer("ann-key"), "x-request-id": "trip-1"}
    chat_events(guarded, secret, headers, session_id=secret)
    guarded.http.get(f"/chat/history?session_id={secret}", headers=bearer("ann-key"))
    guarded.http.post(f"/{secret}", json={"prompt": secret}, headers=bearer(secret))
    guarded.http.post("/chat", json={"message": secret, "images": [f"data:,{secret}"]}, headers=bearer("ann-key"))

    def spans():
        batches = (one for body in guarded.spans for one in ExportTraceServiceRequest.FromString(body).resource_spans)
        return {
            span.name: span
            for batch in batches
            for scope in batch.scope_spans
            for span in scope.spans
            if "trip-1" in str(span)
        }

    wait_for(lambda: len(spans()) == 2)
    assert (spans()["Generate"].trace_id, spans()["Generate"].parent_span_id) == (
        spans()["POST /chat"].trace_id,
        spans()["POST /chat"].span_id,
    )
    lines = [line for line in map(json.loads, guarded.log.splitlines()) if line.get("request_id") == "trip-1"]
    assert {line["message"] for line in lines} == {"The engine begins at token 0", "Generate ok", "POST /chat 200"}
    for hidden in (secret, "ann-key", "lone-key"):
        assert hidden not in guarded.log + str(guarded.spans)


def test_a_gateway_with_no_keys_passes_them_on(guarded):
    with Server("--target", guarded.target, "--no-ui", command="gateway") as gateway:
        statuses = [
            gateway.ready().http.get(path, headers=bearer(key)).status_code
            for path in ("/stats", "/")
            for key in (None, "ann-key")
        ]
        assert statuses == [401, 200, 200, 200]
        assert gateway.http.get("/").text == "vinotap is running"
        assert gateway.http.head("/").status_code == 200  # how Ollama's command line finds a server


def test_a_gateways_tenants_stay_apart_on_a_service_with_no_keys(text_server):
    with Server("--target", text_server.target, "--api-key", "ann:a,bob:b", command="gateway") as gateway:
        turns = [chat_events(gateway.ready(), "Hi", bearer(key), session_id="same")[-1]["turn"] for key in "aba"]
    assert turns == [1, 1, 2]


def test_another_site_cannot_delete_a_conversation(text_server):
    form = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    assert text_server.http.post("/chat/reset?session_id=a", headers=form).status_code == 415


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]", 200), ("rebound.example", 403), ("localhost.example", 403), ("[", 403)],
)
def test_on_loopback_only_local_host_names_are_taken(guarded, host, status):
    assert guarded.http.get("/health", headers={"Host": host}).status_code == status


def test_a_bad_key_is_not_shown_and_an_open_port_gets_a_warning(caplog):
    result = run_vinotap("serve", "--api-key", "ann:two words")
    assert result.stderr.startswith("vinotap: --api-key must be TENANT:KEY or KEY, in ASCII with no spaces;")
    assert "two" not in result.stderr
    everywhere = Settings(network=Network(host="0.0.0.0"))
    for settings in Settings(), replace(everywhere, security=Security(api_key=("key",))), everywhere:
        read_keys(settings, 8000)
    assert [record.getMessage()[:31] for record in caplog.records] == ["Anyone who can reach port 8000 "]


def test_tls_and_mutual_tls(tiny_export, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with Server(tiny_export, "--tls-cert", pem, "--tls-key", pem, "--tls-client-ca", ca) as server:
        server.http = httpx.Client(
            base_url=server.url.replace("http", "https"), verify=ssl.create_default_context(cafile=ca), trust_env=False
        )
        assert chat_events(server.ready(), "Hi")[-1]["type"] == "done"

        def serves(issuer):
            leaf = issuer and issuer.issue_cert("caller")
            pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()) if leaf else ()
            with (
                suppress(vinotap.VinotapError),
                vinotap.Client(
                    server.target, credentials=grpc.ssl_channel_credentials(ca.read_bytes(), *pair)
                ) as client,
            ):
                return client.is_serving()

        assert list(map(serves, (authority, stranger, None))) == [True, None, None]
        flags = ("--target", server.target, "--target-ca", ca, "--target-cert", pem, "--target-key", pem)
        assert run_vinotap("chat", "Hi", "--max-tokens", 2, *flags).returncode == 0
    assert "in PEM" in run_vinotap("gateway", "--tls-cert", ca, "--tls-key", ca, "--http-port", free_port()).stderr


def test_a_models_own_code_runs_only_if_it_is_trusted(tiny_export, tmp_path):
    folder, mark = shutil.copytree(tiny_export, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import TokenizersBackend\nopen({str(mark)!r}, 'w')\nclass Own(TokenizersBackend): pass\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for flags in ((), ("--trust-remote-code",)):
        result = run_vinotap("prepare", folder, *flags, stdin="y\n", HF_MODULES_CACHE=tmp_path / "modules")
        assert mark.exists() == bool(flags), result.stderr
