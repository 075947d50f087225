"""Callers who ask for more than their share of the engine. Each sender is `(server, key, stop)`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from websockets.sync.client import connect

import vinotap

ENDLESS = {"ignore_eos": True, "max_tokens": 1000}


def editor(server, key, stop, fresh=True):
    """Seven keystrokes a second. With `fresh`, each is in a long document that no cache has."""
    url, headers = f"ws://127.0.0.1:{server.http_port}/ws/autocomplete", {"Authorization": f"Bearer {key}"}
    numbers = []
    with connect(url, additional_headers=headers, proxy=None, max_queue=None) as socket:
        while not stop.wait(0.15):
            numbers = random.choices(range(1000), k=200) if fresh else [*numbers, len(numbers)]
            socket.send(json.dumps({"context": "The values are " + "".join(f"{one}, " for one in numbers)}))


def full_queue(server, key, stop):
    _stream(server, key, stop, 40, **ENDLESS)


def same_deadline(server, key, stop):
    _stream(server, key, stop, 12, budget={"deadline_ms": 2000}, **ENDLESS)


def _stream(server, key, stop, callers, **fields):
    def call(_):
        while not stop.wait(0.1):
            prompt = f"Story {random.randrange(1000)}:"
            with suppress(vinotap.VinotapError), closing(client.generate(prompt, **fields)) as events:
                next((event for event in events if stop.is_set()), None)

    with ThreadPoolExecutor(callers) as pool, vinotap.Client(server.target, api_key=key) as client:
        calls = pool.map(call, range(callers))
        stop.wait()
    list(calls)


SENDERS = editor, full_queue, same_deadline
