"""Callers who misuse a test server's ports. Each sender is `(server, key, stop)`, and repeats until `stop` is set."""

import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

CHAT = "/v1/chat/completions"
HI = {"role": "user", "content": "Hi"}
CROWD = 1200  # more than the default --max-connections
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")


def costly_bodies(values=900_000):
    """By name, a route and a body within the default limits whose reading costs far more than its bytes."""
    few, text, name = values // 60, "a" * 400, "n" * 2 * values
    thought = {"type": "thinking", "thinking": text}
    reasoning = {"type": "reasoning", "content": text}
    begun = {"role": "assistant", "status": "in_progress", "content": text}
    call = {"type": "function_call", "call_id": "c", "name": name}
    output = {"type": "function_call_output", "call_id": "c", "output": ""}
    additions = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": f"f{index}"}}}
        for index in range(values // 90)
    ]
    namespace = {"type": "namespace", "name": name, "tools": [{"name": f"f{index}"} for index in range(few)]}
    keys = dict.fromkeys((f"k{index}" for index in range(values)), 0)
    return {
        "template values": (CHAT, {"messages": [HI], "chat_template_kwargs": {"a": [0] * values}}),
        "template keys": ("/v1/messages", {"messages": [HI], "chat_template_kwargs": keys}),
        "wrong items": (CHAT, {"messages": [HI], "stop": [0] * values}),
        "wrong keys": (CHAT, {"messages": [HI], "logit_bias": keys}),
        "wrong metadata": ("/v1/responses", {"input": "Hi", "metadata": keys}),
        "unknown keys": (CHAT, {"messages": [HI], "future_entropy": keys}),
        "lists": (CHAT, {"messages": [HI], "max_tokens": 1, "x": [[]] * (values // 2)}),
        "parts": (CHAT, {"messages": [{**HI, "content": [""] * values}]}),
        "prompts": ("/v1/completions", {"prompt": [""] * values}),
        "documents": ("/v1/rerank", {"query": "a", "documents": [""] * values}),
        "images": ("/api/chat", {"messages": [{**HI, "images": [""] * values}]}),
        "duration": ("/api/chat", {"keep_alive": "1." + "0" * 30 * values + "x"}),
        "thoughts": ("/v1/messages", {"messages": [{"role": "assistant", "content": [thought] * few}, HI]}),
        "tool changes": ("/v1/messages", {"messages": [{"role": "system", "content": additions}, HI]}),
        "reasoning items": ("/v1/responses", {"input": [reasoning] * few}),
        "begun items": ("/v1/responses", {"input": [begun] * few}),
        "results of a long name": ("/v1/responses", {"input": [call, *[output] * 4000]}),
        "a long namespace": ("/v1/responses", {"input": "Hi", "tools": [namespace]}),
    }


def head(path, key=None, length=0, method="POST", extra=""):
    authorization = f"Authorization: Bearer {key}\r\n" if key else ""
    headers = f"Host: localhost\r\n{authorization}{extra}Content-Length: {length}\r\n"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n".encode()


def dial(port, timeout=5):
    return socket.create_connection(("127.0.0.1", port), timeout)


def template_values(server, key, stop):
    _post_all(server, key, stop, [costly_bodies()["template values"]])


def every_costly_body(server, key, stop):
    _post_all(server, key, stop, costly_bodies().values())


def costly_form(server, key, stop):
    """Its file is full of lines that nearly match the boundary."""
    part = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body = part + b"\r\n--boundaryx" * 2_000_000 + b"\r\n--boundary--\r\n"
    kind = "Content-Type: multipart/form-data; boundary=boundary\r\n"
    _send_all(server, stop, [head("/v1/audio/transcriptions", key, len(body), extra=kind) + body])


def huge_reply(server, key, stop):
    body = {"prompt": ["a " * 500] * 256, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 1}
    _post_all(server, key, stop, [("/v1/completions", body)])


def whole_vocabulary_bias(server, key, stop):
    body = {"messages": [HI], "max_tokens": 1, "logit_bias": dict.fromkeys(range(49_152), 1)}
    _post_all(server, key, stop, [(CHAT, body)])


def endless_header(server, key, stop):
    _pour(server, stop, b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Long: ", b"a" * 2**16)


def body_without_a_key(server, key, stop):
    _pour(server, stop, head(CHAT, length=2**40), b" " * 2**16)


def pipelined_requests(server, key, stop):
    """Reads no reply."""
    _pour(server, stop, b"", head("/health", method="GET") * 1000)


def silent_connections(server, key, stop):
    _crowd(server.http_port, stop, b"")


def unfinished_headers(server, key, stop):
    _crowd(server.http_port, stop, b"GET /health HTTP/1.1\r\nX-Slow: a")


def unfinished_bodies(server, key, stop):
    _crowd(server.http_port, stop, head(CHAT, key, 100) + b"{")


def silent_grpc_connections(server, key, stop):
    _crowd(server.grpc_port, stop, b"")


def large_health_checks(server, key, stop):
    message = b"\x0a\x80\x80\x80\x1e" + b"a" * 60 * 2**20  # a service's name
    with grpc.insecure_channel(server.target) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        while not stop.wait(0.5):
            for call in [check.future(message, timeout=5) for _ in range(2)]:
                call.exception()


def endless_health_watches(server, key, stop):
    while not stop.is_set():
        with grpc.insecure_channel(server.target) as channel:
            watches = [channel.unary_stream("/grpc.health.v1.Health/Watch")(b"") for _ in range(CROWD)]
            stop.wait(5)
            del watches


def idle_websockets(server, key, stop):
    """Each sends one large message, compressed if the server agrees, and then stays."""
    message = json.dumps({"type": "ping", "context": "a" * (4 * 2**20 - 100)})
    url, headers = f"ws://127.0.0.1:{server.http_port}/ws/autocomplete", {"Authorization": f"Bearer {key}"}
    with ExitStack() as sockets:
        while not stop.wait(0.1):
            with suppress(OSError, WebSocketException):
                one = sockets.enter_context(connect(url, additional_headers=headers, proxy=None, close_timeout=0))
                one.send(message)
                one.recv(5)


def _post_all(server, key, stop, bodies):
    encoded = [(path, json.dumps(body, separators=(",", ":")).encode()) for path, body in bodies]
    _send_all(server, stop, [head(path, key, len(data)) + data for path, data in encoded])


def _send_all(server, stop, requests, callers=8):
    """Each caller waits for the start of its reply, and leaves after 3 s without one."""

    def call(turn):
        while not stop.wait(0.05):
            turn += 1
            with suppress(OSError), dial(server.http_port) as connection:
                connection.sendall(requests[turn % len(requests)])
                connection.settimeout(0.1)
                leaving = time.monotonic() + 3
                while not stop.is_set() and time.monotonic() < leaving:
                    with suppress(TimeoutError):
                        connection.recv(1)
                        break

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, range(callers)))


def _pour(server, stop, start, filler):
    while not stop.wait(0.01):
        with suppress(OSError), dial(server.http_port, timeout=1) as connection:
            connection.sendall(start)
            while not stop.is_set():
                connection.sendall(filler)


def _crowd(port, stop, start):
    """Takes every place, holds them for two seconds, and takes them anew."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    while not stop.is_set():
        with ExitStack() as held:
            for _ in range(CROWD):
                with suppress(OSError):
                    held.enter_context(dial(port, timeout=1)).sendall(start)
                if stop.is_set():
                    return
            stop.wait(2)


SENDERS = (
    *(template_values, every_costly_body, costly_form, huge_reply, whole_vocabulary_bias),
    *(endless_header, body_without_a_key, pipelined_requests, silent_connections, unfinished_headers),
    *(unfinished_bodies, silent_grpc_connections, large_health_checks, endless_health_watches, idle_websockets),
)
