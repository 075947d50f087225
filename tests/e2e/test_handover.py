"""SIGHUP with one replica."""

import asyncio
import itertools
import os
import re
import signal
import ssl
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import httpx
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import vinotap
from tests.support.api import chat_events
from tests.support.servers import CACHE_DIR, Server, free_port, is_gone, run_vinotap, wait_for
from vinotap.v1 import generation_pb2, generation_pb2_grpc, status_pb2, status_pb2_grpc
from vinotap_service import resources
from vinotap_service.cli.service import new_service
from vinotap_service.cli.succession import load_like
from vinotap_service.config.sources import read_arguments

pytestmark = pytest.mark.slow

# The command, with a supervisor that reads the free memory from a file.
LAUNCHER = """#!{python}
from pathlib import Path
from vinotap_service import resources
from vinotap_service.cli.main import main
resources.available_memory = lambda: int(Path({memory!r}).read_text() or 2**40)
main()
"""


def channel_to(server, tls=None):
    options = [("grpc.use_local_subchannel_pool", 1)]  # a connection of its own
    return grpc.secure_channel(server.target, tls, options) if tls else grpc.insecure_channel(server.target, options)


def pid_over(channel):
    return status_pb2_grpc.StatusServiceStub(channel).GetStatus(status_pb2.GetStatusRequest()).pid


def across_goaway(begin):
    """gRPC cancels a call that crosses GOAWAY on the wire, before any reply. The next goes to the successor."""
    try:
        return begin()
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.CANCELLED:
            raise
    return begin()


@contextmanager
def steady_traffic(server, health_port, tls=None, model=""):
    """Callers of every kind go on without a pause. Any failure raises, but for a stub's call that crosses GOAWAY."""
    stop, rounds, name, replies = threading.Event(), {}, uuid.uuid4().hex, []

    def http():
        assert server.health() == "ok"
        body = {"model": model, "prompt": "Hi", "max_tokens": 2}
        assert (response := server.http.post("/v1/completions", json=body)).status_code == 200, response.text

    def conversation():
        *_, last = chat_events(server, "Go on.", session_id=f"{name}-{len(replies) // 20}", max_new_tokens=2)
        assert last["type"] == "done", last
        replies.append(last["full_response"])

    def python_client():
        assert client.generate_unary("Hi", model=model, max_tokens=2, ignore_eos=True).usage.completion_tokens == 2

    def stub_stream():
        request = generation_pb2.GenerateRequest(prompt="Hi", max_tokens=50, ignore_eos=True)
        generate = generation_pb2_grpc.GenerationServiceStub(channel).Generate
        *_, last = across_goaway(lambda: itertools.chain([next(events := generate(request))], events))
        assert last.done.usage.completion_tokens == 50

    def stub_health():
        reply = across_goaway(lambda: health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()))
        assert reply.status == reply.SERVING

    def new_connection():
        with channel_to(server, tls) as own:
            across_goaway(lambda: pid_over(own))
        assert probe.get(f"http://127.0.0.1:{health_port}/health").status_code == 200

    def repeat(call):
        while not stop.wait(0.002):
            call()
            rounds[call] = rounds.get(call, 0) + 1

    def all_advance():
        before = dict(rounds)
        wait_for(lambda: any(one.done() for one in running) or all(rounds.get(c) != before.get(c) for c in calls))

    calls = http, conversation, python_client, stub_stream, stub_health, new_connection
    with ExitStack() as stack:
        client = stack.enter_context(vinotap.Client(server.target, credentials=tls))
        channel, probe = map(stack.enter_context, (channel_to(server, tls), httpx.Client(trust_env=False)))
        pool = stack.enter_context(ThreadPoolExecutor(len(calls)))
        stack.callback(stop.set)
        running = [pool.submit(repeat, call) for call in calls]
        all_advance()
        yield
        all_advance()
    print(*(line for line in server.log.splitlines() if not re.search(r' (ok|200)", ', line)), sep="\n")
    for one in running:
        one.result()
    stored = [
        said["content"]
        for part in range((len(replies) + 19) // 20)
        for said in server.http.get("/chat/history", params={"session_id": f"{name}-{part}"}).json()["history"]
        if said["role"] == "assistant"
    ]
    assert stored == replies


def replace(server, awaited=None):
    """Sends SIGHUP, and waits until the `awaited` processes have ended: by default, all but the supervisor."""
    old, logged = awaited or server.processes()[1:], len(server.log)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: all(map(is_gone, old)) or "is not replaced" in server.log[logged:], 240)
    assert all(map(is_gone, old)), server.log[logged:]


def assert_the_ports_are_its_own(server):
    with pytest.raises(RuntimeError, match="Failed to bind"):
        grpc.server(None).add_insecure_port(server.target)  # which asks for SO_REUSEPORT


def test_sighup_fails_no_request_and_a_successor_that_cannot_start_changes_nothing(tiny_export, tmp_path):
    def configure(lazy_source=tiny_export, settings=""):
        models = {"first": (tiny_export, "true"), "lazy": (lazy_source, "false")}
        entries = (f'[[models]]\nname="{name}"\nsource="{at}"\npreload={now}\n' for name, (at, now) in models.items())
        config.write_text(settings + "".join(entries))

    config, health_port = tmp_path / "vinotap.toml", free_port()
    configure()
    with Server("--config", config, "--health-port", health_port, "--grace-period", 60) as server:
        with channel_to(server.ready()) as idle, steady_traffic(server, health_port, model="lazy"):
            first = pid_over(idle)
            for attempt, broken in enumerate(({"settings": "top_p = 2\n"}, {"lazy_source": tmp_path / "absent"}), 1):
                configure(**broken)
                server.process.send_signal(signal.SIGHUP)
                wait_for(lambda: server.log.count("Replica 1 is not replaced") == attempt, 120)  # noqa: B023
                assert server.client.status().pid == first
            assert "top_p" in server.log
            assert "The model lazy has failed" in server.log
            assert_the_ports_are_its_own(server)
            # A successor hangs on reading its settings, until the next SIGHUP ends it.
            config.unlink()
            os.mkfifo(config)
            server.process.send_signal(signal.SIGHUP)
            with config.open("w"):
                config.unlink()
                configure()
                replace(server)
            assert pid_over(idle) != first
        assert_the_ports_are_its_own(server)
        assert "already in use" in run_vinotap("service", "--grpc-port", server.grpc_port).stderr
        assert "Traceback" not in server.log


def test_a_successor_that_cannot_listen_leaves_the_gateway_its_socket(tiny_export, tmp_path):
    (config := tmp_path / "vinotap.toml").write_text("")
    with Server(tiny_export, "--config", config) as server:
        first = server.ready().client.status().pid
        config.write_text(f"health_port = {server.http_port}")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "Replica 1 is not replaced" in server.log, 120)
        assert "choose another --health-port" in server.log
        with grpc.insecure_channel(f"unix:{psutil.Process(first).environ()['VINOTAP_GRPC_SOCKET']}") as channel:
            assert pid_over(channel) == first


def test_with_tls_a_stream_outlasts_the_handover_and_without_memory_it_restarts_in_place(tiny_export, tmp_path):
    authority, launcher, memory, health_port = trustme.CA(), tmp_path / "vinotap", tmp_path / "memory", free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    launcher.write_text(LAUNCHER.format(python=sys.executable, memory=str(memory)))
    launcher.chmod(0o755)
    memory.touch()
    flags = "--tls-cert", pem, "--tls-key", pem, "--health-port", health_port, "--grace-period", 120
    tls = grpc.ssl_channel_credentials(ca.read_bytes())
    unbuffered = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with Server(tiny_export, *flags, executable=launcher) as server:
        trusting = ssl.create_default_context(cafile=ca)
        server.http = httpx.Client(base_url=server.url.replace("http", "https"), verify=trusting, timeout=300)
        old = server.ready().processes()[1:]
        with steady_traffic(server, health_port, tls), grpc.secure_channel(server.target, tls, unbuffered) as slow:
            request = generation_pb2.GenerateRequest(prompt="Hi", max_tokens=1500, ignore_eos=True, logprobs=True)
            next(unread := generation_pb2_grpc.GenerationServiceStub(slow).Generate(request))
            replace(server, [process for process in old if process.cmdline()[-1] == "gateway"])
            assert list(unread)[-1].done.usage.completion_tokens == 1500
            wait_for(lambda: all(map(is_gone, old)))
            replace(server)  # a successor can itself be replaced

        # Memory runs short while a successor loads, and is then too short to start one.
        old = server.processes()[1:]
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log.count("while its successor starts") == 3)
        memory.write_text(str(2**20))
        wait_for(lambda: all(map(is_gone, old)), 240)
        replace(server)
        assert chat_events(server.ready(), "Hi")[-1]["type"] == "done"
        [during, before] = [line for line in server.log.splitlines() if "is stopped and started again" in line]
        assert "memory ran short while" in during
        assert "MiB of memory, and 1 MiB is free" in before
        assert "Traceback" not in server.log


def test_a_successor_counts_its_predecessors_memory_as_free(tiny_export, tmp_path, monkeypatch):
    async def loaded():
        with monkeypatch.context() as patch:
            patch.setattr(resources, "available_memory", lambda: 2**20)
            service = new_service(settings)
        try:
            await load_like({"loaded": ["a", "b"], "cache_bytes": 0, "resident_bytes": 2**34}, service, settings)
            return [model.name for model in service.host.models if model.served]
        finally:
            await service.stop()

    models = [{"name": name, "source": str(tiny_export), "preload": False} for name in "abc"]
    settings = read_arguments({"models": models, "cache-dir": str(CACHE_DIR), "data-dir": str(tmp_path)})
    assert asyncio.run(loaded()) == ["a", "b"]
