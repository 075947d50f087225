"""What a caller, with a key or without, can hold of the gRPC port and the health port."""

import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import vinotap
from tests.gateway.test_connections import is_open, read_to_end
from tests.support.hostile_connections import CHAT, HI, HTTP2_PREFACE, dial
from tests.support.servers import Server, free_port, wait_for
from vinotap.v1.generation_pb2 import AutocompleteRequest

PLACES, CALLS = 16, 2 * (16 + 4)
TOKENIZE = "/vinotap.v1.GenerationService/Tokenize"
CHECK = "/grpc.health.v1.Health/Check"
ANN = [("authorization", "Bearer ann")]


@contextmanager
def serving(model, header_timeout):
    keys = "--api-key", "ann:ann", "--api-key", "bob:bob"
    limits = "--max-connections", PLACES, "--max-requests", 4, "--header-timeout", header_timeout, "--max-request-mb", 1
    with Server(model, *keys, *limits, "--health-port", port := free_port()) as server:
        server.health_port = port
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(tiny_export):
    """Nothing times out here, so that no count depends on the machine's speed."""
    with serving(tiny_export, header_timeout=600) as server:
        yield server


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        yield channel


@pytest.fixture
def unsent():
    """Makes the requests of a call that sends only the given ones, and then stays open."""
    over = threading.Event()

    def requests(*sent):
        yield from sent
        over.wait()

    yield requests
    over.set()


def assert_bob_is_served(server):
    with vinotap.Client(server.target, api_key="bob") as client:
        assert client.tokenize("Hi", timeout=30)


def is_bob_served(server):
    with suppress(vinotap.VinotapError), vinotap.Client(server.target, api_key="bob") as client:
        return client.tokenize("Hi", timeout=30)


def test_silent_connections_and_health_checks_time_out(tiny_export, unsent):
    with serving(tiny_export, header_timeout=2) as server, ExitStack() as held:
        channel = held.enter_context(grpc.insecure_channel(server.target))
        stalled = channel.stream_unary(CHECK).future(unsent(), wait_for_ready=True)
        ports = server.grpc_port, server.health_port, server.http_port
        for connection in [held.enter_context(dial(port, 30)) for port in ports]:
            read_to_end(connection)
        assert stalled.exception(30).code() is grpc.StatusCode.DEADLINE_EXCEEDED


def test_silent_connections_are_bounded_and_the_gateway_serves_on(server):
    with ExitStack() as held:
        crowds = [
            [held.enter_context(dial(port, 30)) for _ in range(2 * PLACES)]
            for port in (server.grpc_port, server.health_port, server.http_port)
        ]
        wait_for(lambda: sum(map(is_open, crowds[0])) <= PLACES)
        with dial(server.grpc_port, 30) as refused, suppress(ConnectionError):
            refused.sendall(HTTP2_PREFACE)
            assert refused.recv(100) == b""
        assert httpx.get(f"http://127.0.0.1:{server.health_port}/health", trust_env=False).status_code == 200
        assert sum(map(is_open, crowds[1])) < PLACES
        assert server.http.post(CHAT, json={"messages": [HI], "max_tokens": 1}, headers=dict(ANN)).status_code == 200
    wait_for(lambda: is_bob_served(server))


def test_the_gateway_needs_no_place_on_the_grpc_port(server):
    assert server.http.get("/v1/models", headers=dict(ANN)).status_code == 200
    [gateway] = (one for one in server.processes() if "gateway" in one.cmdline())
    assert not [one for one in gateway.net_connections("tcp") if one.raddr and one.raddr.port == server.grpc_port]


def test_health_checks_that_are_late_keep_no_probe_waiting(channel):
    def late():
        sent.wait(60)
        yield b""

    sent = threading.Event()
    stalled = [channel.stream_unary(CHECK).future(late()) for _ in range(10)]
    wait_for(lambda: sum(call.done() for call in stalled) >= 6)
    assert HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING
    assert sum(not call.done() for call in stalled) == 4
    sent.set()
    assert {call.code() for call in stalled} == {grpc.StatusCode.OK}


def test_watches_without_a_key_leave_room_for_tenants(server, channel):
    watches, stub = [], HealthStub(channel)
    for _ in range(CALLS // 2):
        watches.append(stub.Watch(HealthCheckRequest()))
        assert next(watches[-1]).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError, match="--max-connections"):
        next(stub.Watch(HealthCheckRequest()))
    assert stub.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    assert_bob_is_served(server)


def test_one_tenants_unsent_requests_leave_room_for_anothers(server, channel, unsent):
    calls = [channel.stream_unary(TOKENIZE).future(unsent(), metadata=ANN) for _ in range(CALLS)]
    wait_for(lambda: sum(call.done() for call in calls) >= CALLS // 2, 30)
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert_bob_is_served(server)


def test_idle_streams_count_the_large_requests_that_they_keep(channel, unsent):
    method = channel.stream_stream("/vinotap.v1.GenerationService/Autocomplete")
    request, streams = AutocompleteRequest(id="a" * 1_000_000, context="Hi").SerializeToString(), []
    for _ in range(4):  # half of 8 MiB
        streams.append(method(unsent(request), metadata=ANN))
        next(streams[-1])
    with pytest.raises(grpc.RpcError, match="memory for large requests"):
        next(method(unsent(request), metadata=ANN))


def test_after_a_large_health_check_none_is_read(channel):
    """Last, since it lasts for ten seconds."""
    check, large = HealthStub(channel).Check, HealthCheckRequest(service="a" * 500_000)
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        check(HealthCheckRequest(service="absent"))
    with pytest.raises(grpc.RpcError, match="1024 bytes"):
        check(large)
    assert check(large).status == HealthCheckResponse.SERVING


@pytest.mark.parametrize(("hard", "outcome"), [(4096, "1024 2304"), (1024, "384 1024")])
def test_the_limit_on_open_files_is_raised_or_the_connections_are_fewer(hard, outcome):
    script = f"""
import resource
from vinotap_service.processes.open_files import connections_that_fit
resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
print(connections_that_fit(1024, ports=2), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.strip(), "ulimit" in done.stderr) == (outcome, hard == 1024)
