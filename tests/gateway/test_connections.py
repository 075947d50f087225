"""What a connection may hold and cost, before its key is checked and while it is idle."""

import json
import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress

import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.client.standins import StandIn
from tests.support.hostile_connections import CHAT, HI, dial, head
from tests.support.servers import wait_for
from vinotap_gateway.server.websockets import WebSocketProtocol

ANN = {"authorization": "Bearer ann"}
VERSION = head("/version", "ann", method="GET")


def read_to_end(connection):
    """Fails by the socket's timeout if the server keeps the connection."""
    pieces = []
    with suppress(ConnectionError):
        while piece := connection.recv(2**16):
            pieces.append(piece)
    return b"".join(pieces)


def is_open(connection):
    connection.setblocking(False)
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False
    finally:
        connection.settimeout(5)


def ask_version(connection):
    connection.sendall(VERSION)
    reply = b""
    while not reply.endswith(b"}"):
        piece = connection.recv(1000)
        assert piece
        reply += piece
    assert reply.startswith(b"HTTP/1.1 200")


def open_socket(http, key="ann"):
    url = f"ws://127.0.0.1:{http.base_url.port}/ws/autocomplete"
    return connect(url, additional_headers={"authorization": f"Bearer {key}"}, proxy=None)


@pytest.fixture
def gateway(rig):
    rig.serve("a")
    return lambda **changes: rig.gateway(keys=["ann", "bob"], **changes)


@pytest.mark.parametrize(
    "start",
    [b"GET / HTTP/1.1\r\nX: ", VERSION + b"GET /", head(CHAT, length=10**9), head("/health", length=999, method="GET")],
    ids=["headers", "a second request", "a body after 401", "a body to an open route"],
)
def test_trickling_does_not_extend_the_header_timeout(gateway, start):
    def trickle():
        for _ in range(250):
            connection.sendall(b"a")
            time.sleep(0.02)

    with dial(gateway(header_timeout=0.3).base_url.port) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            trickle()


def test_the_header_timeout_ends_a_silent_connection_but_no_idle_one_or_slow_body(gateway):
    port, body = gateway(header_timeout=0.5).base_url.port, json.dumps({"messages": [HI]}).encode()
    with dial(port) as idle, dial(port) as slow:
        ask_version(idle)
        slow.sendall(head(CHAT, "ann", len(body)))
        with dial(port) as silent:
            assert read_to_end(silent) == b""
        ask_version(idle)
        slow.sendall(body)
        assert slow.recv(100).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "start",
    [b"GET / HTTP/1.1\r\nX: " + b"a" * 2**20, b"GET /" + b"a" * 2**20, head("/", extra="X: a\r\n" * 300)],
    ids=["value", "path", "count"],
)
def test_headers_are_bounded(gateway, start):
    with dial((http := gateway()).base_url.port) as connection:
        connection.sendall(start)
        assert connection.recv(1000).startswith(b"HTTP/1.1 431")
    assert http.get("/version", headers={**ANN, "cookie": "a" * 60_000}).status_code == 200


def test_a_trailer_is_bounded(gateway):
    start = head(CHAT, "ann").replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"0\r\nX: "
    with dial(gateway().base_url.port) as connection:
        with suppress(ConnectionError):
            connection.sendall(start + b"a" * 2**20)
        assert read_to_end(connection) == b""


def test_a_long_pipeline_is_cut_with_notice(gateway):
    with dial(gateway().base_url.port) as connection:
        connection.sendall(VERSION * 100)
        _, *replies = read_to_end(connection).split(b"HTTP/1.1 200")
    assert [b"connection: close" in reply for reply in replies] == [False] * 15 + [True]


def test_a_pipelined_request_ends_when_its_caller_leaves(rig, monkeypatch):
    began, cancelled, body = threading.Event(), threading.Event(), json.dumps({"messages": [HI]}).encode()

    def generate(self, request, context):
        context.add_callback(cancelled.set)
        began.set()
        cancelled.wait(10)

    monkeypatch.setattr(StandIn, "GenerateUnary", generate)
    rig.serve("a")
    with dial(rig.gateway().base_url.port) as connection:
        connection.sendall(head(CHAT, length=len(body)) + body + VERSION)
        assert began.wait(5)
    assert cancelled.wait(5)


def test_when_full_the_connection_that_waited_longest_gives_way(gateway):
    http, body = gateway(max_connections=8), json.dumps({"messages": [HI]}).encode()
    with ExitStack() as held:
        kept, busy = (held.enter_context(dial(http.base_url.port)) for _ in range(2))
        ask_version(kept)
        busy.sendall(head(CHAT, "ann", len(body), extra="Expect: 100-continue\r\n"))
        assert busy.recv(100).startswith(b"HTTP/1.1 100")
        crowd = [held.enter_context(dial(http.base_url.port)) for _ in range(30)]
        assert http.get("/version", headers=ANN).status_code == 200
        assert list(map(is_open, crowd)) == [False] * 25 + [True] * 5
        ask_version(kept)
        busy.sendall(body)
        assert busy.recv(100).startswith(b"HTTP/1.1 200")


def test_when_all_are_busy_a_newcomer_is_told(rig):
    port = rig.gateway(max_connections=2, target=("127.0.0.1:1",)).base_url.port
    with dial(port) as first, dial(port) as second:
        for busy in (first, second):
            busy.sendall(head(CHAT, length=9, extra="Expect: 100-continue\r\n"))
            assert busy.recv(100).startswith(b"HTTP/1.1 100")
        with dial(port) as newcomer:
            assert b"--max-connections" in read_to_end(newcomer)


def test_stalled_handshakes_count_and_time_out(gateway, tmp_path):
    authority, trusting, tls = trustme.CA(), ssl.create_default_context(), {"ssl_certfile": tmp_path / "server.pem"}
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tls["ssl_certfile"])
    authority.configure_trust(trusting)
    port = gateway(max_connections=4, tls=tls).base_url.port
    with ExitStack() as held:
        crowd = [held.enter_context(dial(port)) for _ in range(10)]
        ask_version(held.enter_context(trusting.wrap_socket(dial(port), server_hostname="localhost")))
        assert list(map(is_open, crowd)) == [False] * 7 + [True] * 3
    with dial(gateway(header_timeout=0.3, tls=tls).base_url.port) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        assert read_to_end(stalled) == b""


@pytest.mark.parametrize("keys", [["ann", "bob"], []])
def test_one_callers_sockets_leave_room_for_others(rig, keys):
    rig.serve("a")
    http = rig.gateway(keys, max_connections=8)
    with ExitStack() as held:
        for _ in range(4):
            held.enter_context(open_socket(http))
        with pytest.raises(InvalidStatus, match="429") as refused:
            open_socket(http)
        assert b"--max-connections" in refused.value.response.body
        assert http.post(CHAT, json={"messages": [HI]}, headers={"authorization": "Bearer bob"}).status_code == 200


def test_an_idle_socket_keeps_no_large_message(gateway):
    http, messages = gateway(max_text_mb=8), [{"type": "ping", "x": "a" * 10**6}, {"context": "a" * 10**6}]
    with ExitStack() as held:
        sockets = [held.enter_context(open_socket(http)) for _ in range(6)]
        assert not sockets[0].protocol.extensions  # compression would let one read inflate a thousandfold
        held.callback(tracemalloc.stop)
        tracemalloc.start()
        for one, message in zip(sockets, messages * 3, strict=True):
            one.send(json.dumps(message))
            assert json.loads(one.recv(10)) in ({"type": "pong"}, {"suggestion": "a"})
        ours = tracemalloc.Filter(False, "*/websockets/sync/*")
        wait_for(lambda: sum(one.size for one in tracemalloc.take_snapshot().filter_traces([ours]).traces) < 10**6, 5)
        sockets[1].send(json.dumps({"context": "Hi", "id": 7}))
        assert json.loads(sockets[1].recv(10)) == {"suggestion": "a", "id": 7}
        sockets[1].send(json.dumps({"context": "Hi", "id": "a" * 5000}))
        assert json.loads(sockets[1].recv(10))["error"].startswith("id: is longer")


def test_unfinished_messages_count_for_the_buffer(gateway):
    http, fragment = gateway(max_buffered_mb=1), b"\x01\xff" + (600_000).to_bytes(8) + bytes(4) + b"a" * 600_000
    with open_socket(http) as first, open_socket(http) as second:
        first.socket.sendall(fragment)
        assert first.ping().wait(5)
        with suppress(OSError):
            second.socket.sendall(fragment)
        with pytest.raises(ConnectionClosed) as closed:
            second.recv(5)
        assert closed.value.rcvd is None or "--max-buffered-mb" in closed.value.rcvd.reason  # a reset may overtake it


def test_a_flood_of_frames_closes_the_socket(gateway):
    with open_socket(gateway()) as flooding:
        flooding.socket.sendall(b"\x8a\x80\0\0\0\0" * 5000)  # pongs
        with pytest.raises(ConnectionClosed, match="frames came in a second"):
            flooding.recv(5)


@pytest.mark.parametrize("ending", [b"\x88\x80\0\0\0\0", b"\x8a\x80\0\0\0\0" * 5000], ids=["close", "flood"])
def test_a_closing_socket_that_is_not_read_gives_up_its_place(gateway, monkeypatch, ending):
    def with_small_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        connection_made(self, transport)
        made.append(self)

    made, connection_made = [], WebSocketProtocol.connection_made
    monkeypatch.setattr(WebSocketProtocol, "connection_made", with_small_buffer)
    upgrade = (
        f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
    )
    echoed = json.dumps({"id": "a" * 4000}).encode()
    with socket.socket() as unread:
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        unread.connect(("127.0.0.1", gateway(header_timeout=1).base_url.port))
        unread.sendall(head("/ws/autocomplete", "ann", method="GET", extra=upgrade))
        assert unread.recv(12) == b"HTTP/1.1 101"
        unread.sendall((b"\x81\xfe" + len(echoed).to_bytes(2) + bytes(4) + echoed) * 12)
        wait_for(lambda: made[0].transport.get_write_buffer_size() > 20_000, 20)
        unread.sendall(ending)
        wait_for(lambda: not made[0].app_state["connection"].port.open, 20)
