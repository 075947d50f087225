"""Text and picture requests at twice the machine's capacity, with the governor and without."""

import asyncio
import random
import time
from dataclasses import dataclass

from tests.benchmarks.load import ask, stream_together
from tests.benchmarks.report import section, show
from tests.support.api import picture, user
from tests.support.models import PROSE
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode
from tests.support.servers import Server

DEADLINE_SECONDS, REQUESTS, TEXT_TOKENS = 8, 60, 48


@dataclass
class Case:
    body: dict
    number: str | None

    def is_useful(self, reply):
        # With ignore_eos, an unhurried reply has all its tokens.
        return self.number in reply.text if self.number else reply.usage["completion_tokens"] >= 0.8 * TEXT_TOKENS


def cases(count):
    """Every third is a picture, in turn a small one and a photo. None can come from a cache."""
    for index in range(count):
        number = str(random.randrange(100, 1000))
        if index % 3:
            passage = PROSE[random.randrange(30_000) :][:500]
            yield Case(
                {"messages": [user(f"{number}. Explain: {passage}")], "max_tokens": TEXT_TOKENS, "ignore_eos": True},
                None,
            )
        else:
            paper = tuple(random.randrange(215, 256) for _ in range(3))
            data = encode(draw_text(number, (1600, 1200) if index % 2 else (640, 480), background=paper), "JPEG")
            yield Case({"messages": [user(picture(data), NUMBER_QUESTION)], "max_tokens": 16}, number)


async def offer(server, work, rate, governed, seed):
    """Gives each case's reply, or None if its time was up, at which its caller leaves."""
    rng, start, calls = random.Random(seed), time.perf_counter(), []

    async def call(case):
        headers = {"x-deadline-ms": 1000 * DEADLINE_SECONDS} if governed else {}
        try:
            return await asyncio.wait_for(ask(server, headers, **case.body), DEADLINE_SECONDS)
        except TimeoutError:
            return None

    for moment, case in zip(sorted(rng.uniform(0, len(work) / rate) for _ in work), work, strict=True):
        await asyncio.sleep(start + moment - time.perf_counter())
        calls.append(asyncio.create_task(call(case)))
    return await asyncio.gather(*calls)


def under_overload(rounds):
    section(f"SmolVLM-256M, {REQUESTS} requests at twice the capacity, each due in {DEADLINE_SECONDS} s")
    capacities, useful, held, refused = [], {True: [], False: []}, [], []
    with Server() as server:
        for seed in range(rounds):
            sample = [case.body for case in cases(12)]
            capacities.append(len(sample) / stream_together(server.ready(), sample)[0])
            for governed in (True, False):
                work = list(cases(REQUESTS))
                replies = asyncio.run(offer(server, work, 2 * capacities[-1], governed, seed))
                served = [
                    (case, reply) for case, reply in zip(work, replies, strict=True) if reply and reply.status == 200
                ]
                useful[governed].append(sum(case.is_useful(reply) for case, reply in served))
                if governed:
                    refused.append(sum(bool(reply and reply.status != 200) for reply in replies))
                    kept = sum(reply.last["vinotap"]["budget_held"] for _, reply in served)
                    held.append(100 * kept / (REQUESTS - refused[-1]))
                server.wait_until_idle()
    show("capacity", capacities, "requests/s")
    show("refused at once", refused)
    show("admitted deadlines that held", held, "%")
    show("useful answers with the governor", useful[True])
    show("useful answers without it", useful[False])
    show("as many, over all rounds", [sum(useful[True]) / max(sum(useful[False]), 1)], "times")
