"""Two real replicas, and what can befall them."""

import os
import signal
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import httpx
import psutil
import pytest

import vinotap
from tests.support.api import RefusalError, chat_events
from tests.support.fleet import assert_a_proxy_serves
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.needs import ROOT, program
from tests.support.servers import Server, environment, free_port, is_gone, wait_for

pytestmark = pytest.mark.slow  # the pair alone takes over half a minute to start

ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def pair():
    flags = (
        "--replicas",
        2,
        "--health-port",
        health_port := free_port(span=2),
        "--stall-timeout",
        12,
        "--grace-period",
        60,
    )
    with Server(TEXT_MODEL, *flags) as server:
        server.health_port, server.targets = health_port, [f"127.0.0.1:{server.grpc_port + i}" for i in range(2)]
        yield server.ready()


@pytest.fixture
def pids(pair):
    return ready_pids(pair)


def ready_pids(server, but=()):
    def found():
        pids = [one["pid"] for one in server.replicas() if one["ready"] and one["pid"] not in but]
        return len(pids) == 2 and pids

    return wait_for(found, 180)


def running(server):
    return [one["running"] + one["waiting"] for one in server.replicas()]


@pytest.mark.parametrize(
    ("request_of", "loads"),
    [
        (lambda index: {"source": f"{index}"}, [4, 4]),
        (lambda index: {"source": f"{index}", "affinity": "one"}, [2, 6]),
        (lambda index: {"source": f"{PROSE[:300]} {index}"}, [2, 6]),
    ],
    ids=["unrelated", "a key", "an opening"],
)
def test_related_requests_stay_together_up_to_a_bound(pair, pids, request_of, loads):
    with vinotap.Client(pair.targets) as client, ExitStack() as calls:
        for index in range(8):
            next(calls.enter_context(closing(client.generate(**request_of(index), **ENDLESS))))
            if index == 2:
                assert max(running(pair)) == (2 if loads == [4, 4] else 3)
        assert max(running(pair)) <= loads[1]
    wait_for(lambda: running(pair) == [0, 0])


def test_the_operators_routes_cover_every_replica(pair, pids):
    before = pair.http.get("/stats").json()["totals"]["completed"]
    for _ in range(2):
        pair.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
    assert pair.http.get("/stats").json()["totals"]["completed"] == before + 2
    assert [one["address"] for one in pair.replicas()] == pair.targets
    assert all(
        f'vinotap_kv_blocks_total{{model="{TEXT_MODEL}",replica="{target}"}}' in pair.http.get("/metrics").text
        for target in pair.targets
    )
    assert pair.http.get("/health").json()["load"]["max_requests"] == 64


@contextmanager
def under_load(server):
    """Four conversations go on. A turn that fails is sent again with its id, and the failures are yielded."""
    stop, failures, progress = threading.Event(), [], [0] * 4

    def talk(index):
        name, acknowledged = uuid.uuid4().hex, []
        while not stop.is_set():
            turn = f"{len(acknowledged)}"
            try:
                *tokens, last = chat_events(
                    server, "Tell a story.", session_id=name, turn_id=turn, max_new_tokens=12, system_prompt=turn
                )
            except RefusalError as error:
                tokens, last = [], {"type": "error", "message": error.message}
            if last["type"] == "error":
                failures.append(last["message"])
                continue
            assert "".join(token["text"] for token in tokens) == last["full_response"]
            assert last["finish_reason"] in ("stop", "cancelled") or last["total_tokens"] == 12
            acknowledged.append(last["full_response"])
            progress[index] += 1
            if len(acknowledged) == 3 or stop.is_set():
                history = server.http.get("/chat/history", params={"session_id": name}).json()["history"]
                assert [said["content"] for said in history if said["role"] == "assistant"] == acknowledged
                name, acknowledged = uuid.uuid4().hex, []

    def all_advance():
        before = list(progress)
        wait_for(lambda: any(one.done() for one in talks) or all(map(int.__gt__, progress, before)), 120)

    with ThreadPoolExecutor(4) as pool:
        talks = [pool.submit(talk, index) for index in range(4)]
        try:
            all_advance()
            yield failures
            all_advance()
        finally:
            stop.set()
    for one in talks:
        one.result()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_replica_hangs_no_request_and_loses_no_turn(pair, pids, number):
    with under_load(pair) as failures:
        victim = wait_for(lambda: next((one["pid"] for one in pair.replicas() if one["running"]), None))
        os.kill(victim, number)
        ready_pids(pair, but=[victim])
    assert len(failures) <= 4  # only streams that had begun there


def test_a_rolling_restart_fails_no_request(pair, pids):
    old = pair.processes()[1:]
    with under_load(pair) as failures:
        pair.process.send_signal(signal.SIGHUP)
        ready_pids(pair, but=pids)
        wait_for(lambda: all(map(is_gone, old)))  # the gateway too
    assert failures == []
    assert "Traceback" not in pair.log


def test_callers_wait_for_a_gateway_that_was_killed(pair, pids):
    [gateway] = [process for process in pair.processes() if process.cmdline()[-1] == "gateway"]
    gateway.kill()
    wait_for(lambda: is_gone(gateway))
    assert httpx.get(f"{pair.url}/version", timeout=60, trust_env=False).status_code == 200


def test_through_haproxy(pair, pids):
    variables = {"LISTEN": (address := f"127.0.0.1:{free_port()}")}
    for index, target in enumerate(pair.targets):
        variables |= {f"REPLICA_{index + 1}": target, f"HEALTH_{index + 1}": pair.health_port + index}
    command = [program("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
    with subprocess.Popen(command, env=environment(**variables)) as proxy, vinotap.Client(address) as client:
        try:
            with vinotap.Client(pair.targets) as direct:
                assert_a_proxy_serves(client, direct.replicas())
        finally:
            proxy.kill()


def test_sigterm_lets_streams_finish_admits_nobody_and_exits_0(tiny_export):
    with Server(tiny_export, "--grace-period", 120, "--speculation", "false") as server:
        body = {"prompt": "Once", "max_tokens": 3000, "stream": True, "n": 2, **ENDLESS}
        with server.ready().http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            server.process.terminate()
            wait_for(lambda: server.health() == "stopping")
            with pytest.raises(vinotap.VinotapError, match="shutting down"):
                server.client.replicas()[0].generate_unary("Hi")
            assert list(lines)[-1] == "data: [DONE]"
        assert server.process.wait(30) == 0


def test_a_stuck_engine_is_restarted():
    # One step for the whole prompt takes far longer than the limit.
    with Server(TEXT_MODEL, "--stall-timeout", 1, "--step-tokens", 8000) as server:
        pid = server.ready().client.hosted_models()[0].pid
        with pytest.raises(vinotap.VinotapError, match=r"has failed.*--stall-timeout"):
            server.client.replicas()[0].generate_unary(PROSE[:30_000], max_tokens=1)
        assert server.health() != "ok"
        wait_for(lambda: not psutil.pid_exists(pid))
        assert server.ready().client.hosted_models()[0].pid != pid
        assert "--stall-timeout" in server.log


def test_a_reader_that_stalls_pauses_its_own_work_only_and_loses_nothing(tiny_export):
    unbuffered = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
    with Server(tiny_export) as server, vinotap.Client(server.target, grpc_options=unbuffered) as client:
        server.ready()
        events = client.generate("Hi", n=2, max_tokens=2000, ignore_eos=True, logprobs=True)
        next(events)
        wait_for(lambda: server.metric("generated_tokens_total") and not server.load().kv_blocks_used)
        assert server.client.generate_unary("Hi", max_tokens=1).usage.completion_tokens == 1
        assert server.load().waiting == 1
        assert sum(len(event.logprobs) for event in events) >= 3990  # but for end tokens


def test_another_way_to_a_target_holds_for_a_name_too(monkeypatch):
    dialled, dial = [], grpc.insecure_channel
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: [(0, 0, 0, "", ("127.0.0.1", 0))])
    monkeypatch.setattr(grpc, "insecure_channel", lambda to, options: dialled.append(to) or dial(to, options))
    with vinotap.Client("replica.test:7", via={"replica.test:7": "unix:absent"}) as client:
        client._pool.resolve()
        client._pool.replicas()
    assert set(dialled) == {"unix:absent"}


def test_a_name_stands_for_all_its_addresses(monkeypatch):
    found = [(0, 0, 0, "", (address, 0)) for address in ("127.0.0.2", "::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: found)
    with vinotap.Client("replicas.test:7") as client:
        assert [replica.target for replica in client.replicas()] == ["127.0.0.1:7", "127.0.0.2:7"]
        del found[0]
        client._pool.resolve()
        assert [replica.target for replica in client.replicas()] == list(client._pool.known) == ["127.0.0.1:7"]
