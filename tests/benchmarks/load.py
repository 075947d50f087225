"""Streams requests through the gateway, and times them as a caller would.

It reads bare sockets, since it shares its cores with the server and an HTTP library costs as much as the gateway.
"""

import asyncio
import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

_EVENT = re.compile(rb"data: (\{.*\})\n")


@dataclass
class Timed:
    status: int
    arrivals: list = field(default_factory=list)  # seconds from sending to each piece of text
    total: float = 0
    text: str = ""
    last: dict = field(default_factory=dict)

    @property
    def usage(self):
        assert "usage" in self.last, (self.status, self.last)
        return self.last["usage"]

    @property
    def rate(self):
        return (self.usage["completion_tokens"] - 1) / (self.total - self.arrivals[0])


def random_tokens(count):
    """Never the same twice, so that the prefix cache plays no part."""
    return random.choices(range(300, 20_000), k=count)


async def ask(server, headers=None, on_piece=None, **body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    content = json.dumps({"temperature": 0, "stream": True, "stream_options": {"include_usage": True}, **body})
    head = {"Host": "localhost", "Connection": "close", "Content-Length": len(content), **(headers or {})}
    lines = [f"POST {route} HTTP/1.1", *(f"{name}: {value}" for name, value in head.items()), "", content]
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.http_port)
    try:
        writer.write("\r\n".join(lines).encode())
        result = Timed(int((await reader.readline()).split()[1]))
        async for line in reader:
            if event := _EVENT.match(line):
                result.last = json.loads(event[1])
                for choice in result.last.get("choices", ()):
                    if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                        result.arrivals.append(time.perf_counter() - start)
                        result.text += piece
                        if on_piece:
                            on_piece()
    finally:
        writer.close()
    result.total = time.perf_counter() - start
    return result


def stream(server, **body):
    return asyncio.run(ask(server, **body))


def stream_together(server, bodies):
    """Returns the seconds until the last one finished, and each one's result."""

    async def together():
        return await asyncio.gather(*(ask(server, **body) for body in bodies))

    start, results = time.perf_counter(), asyncio.run(together())
    return time.perf_counter() - start, results


@contextmanager
def background_streams(server, count):
    """Endless ones, each of which has begun to write."""

    def read(events):
        with closing(events):
            next(event for event in events if event.text)
            begun.wait()
            next(event for event in events if over.is_set())

    begun, over = threading.Barrier(count + 1), threading.Event()
    with ThreadPoolExecutor(count) as pool:
        try:
            pool.map(read, [server.client.generate(f"Story {index}:", ignore_eos=True) for index in range(count)])
            begun.wait()
            yield
        finally:
            over.set()
