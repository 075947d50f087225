"""Short generations at ten times --max-requests, with disconnects and bad input: `make soak`. It ends by itself."""

import argparse
import asyncio
import random
import sys
from collections import Counter

from tests.benchmarks.load import ask, random_tokens
from tests.support.api import picture, user
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server

MAX_REQUESTS, LONGEST_SECONDS = 32, 1800
BAD = [
    {"prompt": 5},
    {"prompt": [10**9]},
    {"messages": []},
    {"prompt": "a", "top_p": 7},
    {"messages": [user(picture(b"x"))]},
]


def good():
    extras = [
        {},
        {"temperature": 1, "top_p": 0.9},
        {"n": 2},
        {"future_entropy": {"candidates": 2}},
        {"guided_regex": "[a-z ]+"},
    ]
    if random.random() < 0.1:
        return {"messages": [user("Hi")], "conversation_id": str(random.random()), "max_tokens": 3}
    return {"prompt": random_tokens(random.choice([4, 4, 4, 40])), "max_tokens": 3, **random.choice(extras)}


async def run(server, outcomes, until):
    async def caller():
        while outcomes["completed"] < until:
            luck = random.random()
            try:
                async with asyncio.timeout(random.uniform(0, 0.3) if luck < 0.1 else 120):
                    reply = await ask(server, **(random.choice(BAD) if luck > 0.9 else good()))
            except TimeoutError:
                outcomes["left" if luck < 0.1 else "hung"] += 1
                continue
            outcomes[("completed" if "usage" in reply.last else "broken") if reply.status == 200 else reply.status] += 1
            if reply.status == 429:
                await asyncio.sleep(random.uniform(1, 3))

    async with asyncio.timeout(LONGEST_SECONDS):
        await asyncio.gather(*(caller() for _ in range(10 * MAX_REQUESTS)))


parser = argparse.ArgumentParser("make soak", description=__doc__)
parser.add_argument("--completed", type=int, default=5000)
wanted, outcomes, memory = parser.parse_args().completed, Counter(), []
# The cache is small enough to fill while warming up.
with Server(TEXT_MODEL, "--max-requests", MAX_REQUESTS, "--kv-cache-mb", 64, "--log-level", "warning") as server:
    for until in (wanted // 5, wanted // 5 + wanted):
        asyncio.run(run(server.ready(), outcomes, until))
        server.assert_serving()  # which also waits for every block to be free
        each = {process.cmdline()[-1]: process.memory_info().rss // 10**6 for process in server.processes()[1:]}
        memory.append(sum(process.memory_info().rss for process in server.processes()) / 1e6)
        print(f"{dict(outcomes)}; no block is held; {memory[-1]:.0f} MB, of which {each}", flush=True)
sys.exit(bool(outcomes.keys() - {"completed", "left", 400, 429}) or memory[1] > 1.05 * memory[0])
