"""What stands between gRPC and a method."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import vinotap
from tests.support.in_process import LocalService
from tests.support.servers import wait_for
from vinotap_service.rpc import generation, requests
from vinotap_service.rpc.pause import Pause


def test_large_requests_count_until_they_are_admitted(tiny_export, monkeypatch):
    def read(*arguments):
        may_read.wait(60)
        return read_tokenize(*arguments)

    async def tokenize(*_):
        admitted.append(None)
        while not may_end.is_set():
            await asyncio.sleep(0.01)
        return [1]

    def send(count):
        return [pool.submit(client.tokenize, "a" * 1_000_000) for _ in range(count)]

    may_read, may_end, admitted, read_tokenize = threading.Event(), threading.Event(), [], requests._read_tokenize
    monkeypatch.setattr(requests, "_read_tokenize", read)
    monkeypatch.setattr(generation, "tokenize", tokenize)
    with (
        LocalService(tiny_export, "--max-request-mb", 1) as service,
        vinotap.Client(service.grpc_target) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        try:
            calls = send(9)  # 8 MiB has room for eight
            [refused] = wait_for(lambda: [call for call in calls if call.done()], 30)
            assert "memory for large requests" in str(refused.exception())
            may_read.set()
            wait_for(lambda: len(admitted) == 8)
            send(8)
            wait_for(lambda: len(admitted) == 16)
        finally:
            may_read.set()
            may_end.set()


def test_a_pause_holds_calls_back_until_it_ends():
    async def run():
        with (pause := Pause()).holding():
            call = asyncio.create_task(pause.intercept_service(asyncio.sleep, 0))
            await asyncio.wait([call], timeout=0.01)
            assert not call.done()
        await call

    asyncio.run(run())
