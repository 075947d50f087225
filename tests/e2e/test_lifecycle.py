"""Starting, stopping and failing."""

import json
import os
import shutil
import signal
import socket

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.api import GrpcApi, HttpApi, user
from tests.support.models import GPT2_MODEL
from tests.support.servers import Server, free_port, is_gone, run_vinotap, wait_for

ENDLESS = {"prompt": "Once", "ignore_eos": True, "stream": True, "n": 16}


def grpc_health(server):
    with grpc.insecure_channel(server.target) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.ServingStatus.Name(reply.status)


def test_health_is_red_while_no_helper_can_be_started(tiny_export):
    with Server(tiny_export) as server:
        service = psutil.Process(server.ready().client.status().pid)
        with grpc.insecure_channel(server.target) as channel:  # it could not be opened later
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            open_files = service.rlimit(psutil.RLIMIT_NOFILE)
            service.rlimit(psutil.RLIMIT_NOFILE, (3, open_files[1]))
            refusal = HttpApi(server).refusal("Hi", guided_regex="a+")
            assert (refusal.status, refusal.code) == (429, "overloaded")
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            wait_for(lambda: server.http.get("/health").status_code == 503)
            service.rlimit(psutil.RLIMIT_NOFILE, open_files)
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        body = {"prompt": "Hi", "guided_regex": "aa"}
        assert server.ready().http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "aa"


def test_while_loading_health_says_so_and_ctrl_c_leaves_no_converter(tiny_checkpoint, tmp_path):
    port = free_port()
    with Server(tiny_checkpoint, "--cache-dir", tmp_path, "--health-port", port) as server:
        wait_for(lambda: server.health() == "loading" and len(server.processes()) == 5)  # with the converter
        health = server.http.get("/health")
        assert (health.status_code, grpc_health(server)) == (503, "NOT_SERVING")
        assert health.json()["detail"].startswith("Converting")
        assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 503
        for api in (GrpcApi(server), HttpApi(server)):
            assert (api.refusal("Hi").status, api.refusal("Hi").code) == (503, "model_loading")
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).headers["retry-after"] == "5"
        assert server.http.get("/pool/status").json()["replicas"][0]["ready"] is False
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends it
        assert server.process.wait(30) == 0
        wait_for(lambda: all(map(is_gone, processes)))
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)],
    ids=["ctrl-c", "past the grace period", "supervisor killed"],
)
def test_however_it_ends_streams_fail_aloud_and_no_process_is_left(tiny_export, number, status):
    with Server(tiny_export) as server:
        processes = server.ready().processes()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            server.process.send_signal(number)
            *_, last = lines
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        assert server.process.wait(30) == status
        wait_for(lambda: all(map(is_gone, processes)))
        assert "Traceback" not in server.log


def test_closing_its_terminal_ends_it(tiny_export):
    window, terminal = os.openpty()
    with Server(tiny_export, "--log-level", "error", stderr=terminal) as server:
        processes = server.ready().processes()
        for descriptor in (terminal, window):
            os.close(descriptor)
        os.killpg(server.process.pid, signal.SIGHUP)  # as the shell passes it on
        assert server.process.wait(30) == 0
        assert all(map(is_gone, processes))


@pytest.mark.slow
def test_the_parts_run_alone_and_unseeded_replies_vary_across_restarts(tiny_export):
    target, port, replies = f"127.0.0.1:{(grpc_port := free_port())}", free_port(), []
    with Server("--target", target, "--cors-origin", "*", command="gateway") as gateway:
        wait_for(lambda: gateway.health() == "unavailable")
        for _ in range(2):
            assert HttpApi(gateway).refusal("Hi").status == 503
            assert "vinotap_service_up 0" in gateway.http.get("/metrics").text
            with Server(tiny_export, "--grpc-port", grpc_port, "--health-port", port, command="service"):
                replies.append(
                    [HttpApi(gateway.ready()).ask("Hi", temperature=1, seed=seed).text for seed in (None, 7)]
                )
                with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probe:
                    assert probe.get("/health").json() == {"status": "ok"}
                    assert f'vinotap_generated_tokens_total{{model="{tiny_export}"}} 32' in probe.get("/metrics").text
            wait_for(lambda: gateway.health() == "unavailable")
        assert (
            gateway.http.get("/version", headers={"Origin": "https://a.example"}).headers["access-control-allow-origin"]
            == "*"
        )
    assert replies[0][0] != replies[1][0]
    assert replies[0][1] == replies[1][1]


@pytest.mark.parametrize(
    ("command", "flag"),
    [("serve", "--http-port"), ("serve", "--grpc-port"), ("service", "--grpc-port"), ("gateway", "--http-port")],
)
def test_a_port_in_use_is_a_clear_error(command, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        result = run_vinotap(command, flag, port, VINOTAP_GRPC_PORT=free_port(), VINOTAP_HTTP_PORT=free_port())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"Port {port} on 127.0.0.1 is already in use" in line
    assert flag in line


@pytest.mark.parametrize(("flags", "words"), [(["./absent"], "is not a folder"), (["--top-p", 2], "--top-p must be")])
def test_a_start_that_fails_says_why_in_one_line(flags, words):
    with Server(*flags, "--log-level", "error") as server:
        assert server.process.wait(60) == 1
        [line] = server.log.splitlines()
        assert words in line


def test_the_models_own_template_and_generation_config_apply(tiny_export, tmp_path):
    folder = shutil.copytree(tiny_export, tmp_path / "model")
    template = folder / "chat_template.jinja"
    refusal = "{% if 'brief' in messages[0].content %}{{ raise_exception('Not so short ' + 'é' * 9999) }}{% endif %}"
    template.write_text(refusal + template.read_text())
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 5}')
    with Server(folder) as server:
        for api in (GrpcApi(server.ready()), HttpApi(server)):
            refused = api.refusal([{"role": "system", "content": "Be brief."}, user("Hi")])
            assert (refused.status, refused.code) == (400, "template_refused")
            assert "Not so short" in refused.message
            reply = api.ask([user("Hi")], temperature=None, max_tokens=None, n=2)
            assert (reply.completion_tokens, reply.texts[0]) == (10, reply.texts[1])


@pytest.mark.slow
def test_a_model_without_a_template_takes_raw_prompts_only():
    with Server(GPT2_MODEL, "--weights", "fp16") as server:
        api = HttpApi(server.ready())
        assert api.ask("One, two, three, four,", max_tokens=1).text == " five"
        assert "/v1/completions" in api.refusal([user("Hi")]).message
