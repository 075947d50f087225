"""How the tokens are divided: between tenants, between callers with one deadline, and between an editor and a chat."""

import asyncio
import threading
import time
from collections import Counter

from tests.benchmarks.load import ask, random_tokens, stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import user
from tests.support.hostile_shares import editor
from tests.support.models import LARGE_MODEL, TEXT_MODEL
from tests.support.servers import Server

SECONDS, SETTLING_SECONDS, HOG_CALLERS = 12, 6, 40
DEADLINES_MS = {TEXT_MODEL: 2000, LARGE_MODEL: 8000}  # about the same work for each model
KEYS = "--api-key", "hog:hog", "--api-key", "other:other"


async def tokens_a_second(server, callers):
    """By tenant. Each caller sends its next request as soon as the last has ended."""
    counts = Counter()

    async def call(tenant):
        headers, body = {"Authorization": f"Bearer {tenant}"}, {"max_tokens": 64, "ignore_eos": True}
        while True:
            reply = await ask(server, headers, prompt=random_tokens(16), **body)
            assert reply.status == 200 or (tenant, reply.status) == ("hog", 429) or callers[tenant] > 16, reply
            await asyncio.sleep(0.5 * (reply.status != 200))

    calls = []
    for tenant, count in callers.items():  # the first has filled the queue when the second comes
        calls += [asyncio.create_task(call(tenant)) for _ in range(count)]
        await asyncio.sleep(SETTLING_SECONDS / 2)
    for sign, seconds in (-1, SECONDS), (1, 0):
        for tenant in callers:
            counts[tenant] += sign * server.metric("tenant_generated_tokens_total", tenant=tenant) / SECONDS
        await asyncio.sleep(seconds)
    for one in calls:
        assert not one.done(), one.exception()
        one.cancel()
    return counts


def two_tenants(rounds):
    section(f"SmolLM2-1.7B: one tenant keeps the queue full with {HOG_CALLERS} callers")
    with Server(LARGE_MODEL, *KEYS, "--api-key", "ops:ops operator", key="ops") as server:
        rates = {count: [] for count in (0, 1, 4, HOG_CALLERS)}
        for _ in range(rounds):
            for count, found in rates.items():
                found.append(asyncio.run(tokens_a_second(server.ready(), {"hog": HOG_CALLERS, "other": count})))
                server.wait_until_idle()
    alone = [one.total() for one in rates.pop(0)]
    show("alone", alone, "tokens/s")
    for count, found in rates.items():
        show(
            f"the share of a second tenant with {count} callers",
            [100 * one["other"] / one.total() for one in found],
            "%",
        )
        show_ratio("  both together, against the first alone", [one.total() for one in found], alone)


def one_deadline(rounds):
    for model, deadline in DEADLINES_MS.items():
        section(f"{model}: 12 callers at once, each due in {deadline} ms, with open-ended replies")
        on_time, least, each = [], [], []
        with Server(model) as server:
            for _ in range(rounds):
                body = {"headers": {"x-deadline-ms": deadline}, "ignore_eos": True}
                bodies = [
                    {"messages": [user(f"Tell a long story about {random_tokens(1)}.")], **body} for _ in range(12)
                ]
                _, replies = stream_together(server.ready(), bodies)
                tokens = [reply.usage["completion_tokens"] if reply.status == 200 else 0 for reply in replies]
                on_time.append(sum(one.status == 200 and one.total <= deadline / 1000 for one in replies))
                each.append(sum(tokens) / 12)
                least.append(min(tokens) / each[-1])
                server.wait_until_idle()
        show("served on time", on_time)
        show("tokens for each, on average", each)
        show("the least that one got, of an equal share", least)


def beside_an_editor(rounds):
    section("SmolLM2-1.7B: a chat beside one editor of the same tenant")
    rates = {None: [], False: [], True: []}
    with Server(LARGE_MODEL, "--speculation", "false") as server:
        for _ in range(rounds):
            for fresh, found in rates.items():
                stop = threading.Event()
                if fresh is not None:
                    threading.Thread(target=editor, args=(server.ready(), "", stop, fresh)).start()
                    time.sleep(1)
                found.append(stream(server.ready(), prompt=random_tokens(8), max_tokens=64, ignore_eos=True).rate)
                stop.set()
                time.sleep(0.3)
                server.wait_until_idle()
    show_ratio("the chat's speed, while a word is typed each 150 ms", rates[False], rates[None])
    show_ratio("the same, with a new document each time", rates[True], rates[None])
