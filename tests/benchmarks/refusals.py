"""How long input past each limit takes to refuse, and the memory that this takes."""

import json
import threading
import time
from contextlib import suppress

import grpc
import psutil

from tests.benchmarks.report import section, show
from tests.support.api import picture, tool, user
from tests.support.pictures import png_claiming
from tests.support.servers import Server
from vinotap.v1.generation_pb2 import GenerateRequest

MOST = 63 * 2**20
CAP_MB = 600
HELLO = {"messages": [user("Hi")]}


def bodies():
    yield "request size", b" " * (65 * 2**20)
    yield "values", b'{"x": [' + b"0," * (MOST // 2) + b"0]}"
    yield "JSON depth", b'{"x": ' + b"[" * 900_000
    for name, body in {
        "context, by 7 MiB": {"messages": [user("a " * 7 * 2**19)]},
        "context, by 7 MiB of system prompt": {"messages": [{"role": "system", "content": "a " * 7 * 2**19}]},
        "text, by 63 MiB": {"messages": [user("a " * (MOST // 2 - 100))]},
        "messages": {"messages": [{"role": "user"}] * 35_000},
        "stop strings": {**HELLO, "stop": ["a"] * 900_000},
        "tools": {**HELLO, "tools": [tool("a")] * 9000},
        "n": {**HELLO, "n": 10**9},
        "pictures": {"messages": [user(*[picture(b"x")] * 18_000)]},
        "megapixels": {"messages": [user(picture(png_claiming(60_000, 60_000)))]},
        "megapixels, in a request of 63 MiB": {
            "messages": [user(picture(png_claiming(60_000, 60_000) + bytes(MOST * 3 // 4)))]
        },
    }.items():
        yield name, json.dumps(body).encode()


def past_each_limit(rounds):
    section(f"Refusing input that is far past a limit, each process capped at {CAP_MB} MB more than at rest")
    with Server() as server, grpc.insecure_channel(server.target) as channel:
        processes, memory, over = server.ready().processes(), [], threading.Event()
        for process in processes:  # past this, an allocation fails, and the answer is no refusal
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP_MB * 10**6,) * 2)

        def watch():
            while not over.wait(0.01):
                memory.append(sum(process.memory_info().rss for process in processes) / 1e6)

        def over_http(body):
            assert server.http.post("/v1/chat/completions", content=body).status_code in (400, 413)

        def over_grpc(payload):
            call = channel.unary_stream("/vinotap.v1.GenerationService/Generate")(payload)
            with suppress(grpc.RpcError):
                next(call)
            assert call.code() is grpc.StatusCode.INVALID_ARGUMENT

        def seconds(send, content):
            start = time.perf_counter()
            send(content)
            return time.perf_counter() - start

        threading.Thread(target=watch, daemon=True).start()
        for name, body in bodies():
            show(name, [seconds(over_http, body) for _ in range(rounds)], "s")
        text = GenerateRequest(prompt="a" * MOST).SerializeToString()
        for name, payload in ("values", b"\x0a\x00" * (MOST // 2)), ("text", text):
            show(f"{name}, over gRPC", [seconds(over_grpc, payload) for _ in range(rounds)], "s")
        over.set()
    show("the most memory above that at the start", [max(memory) - memory[0]], "MB")
