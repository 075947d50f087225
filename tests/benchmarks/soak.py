"""Ten times as many callers as places, on every task and dialect, with disconnects and bad input: `make soak`."""

import argparse
import asyncio
import random
import signal
import sys
from collections import Counter

from tests.benchmarks import traffic
from tests.support.servers import Server

MAX_REQUESTS, LONGEST_SECONDS = 32, 1800
TENANTS = "a", "b", "c"
GOOD = {"completed", "left", 400, 429}


async def run(server, outcomes, completed, until):
    async def caller(callers):
        while completed.total() < until:
            luck = random.random()
            [kind] = [callers.bad] if luck > 0.9 else random.choices(list(traffic.KINDS), traffic.KINDS.values())
            outcome = 429
            while outcome == 429:  # the same kind again, or those that take a place for longest would be rare
                try:
                    async with asyncio.timeout(random.uniform(0, 0.3) if luck < 0.1 else 120):
                        outcome = await (kind() if luck > 0.9 else kind(callers))
                except TimeoutError:
                    outcome = "left" if luck < 0.1 else f"{kind.__name__} hung"
                is_expected = outcome in GOOD and (outcome == 400) <= (luck > 0.9) <= (outcome != "completed")
                outcomes[outcome if is_expected else f"{kind.__name__}: {outcome}"] += 1
                if outcome == "completed":
                    completed[kind.__name__] += 1
                await asyncio.sleep(random.uniform(1, 3) if outcome == 429 else 0)

    async with asyncio.timeout(LONGEST_SECONDS), traffic.callers_of(server, TENANTS) as tenants:
        await asyncio.gather(*(caller(tenants[index % len(tenants)]) for index in range(10 * MAX_REQUESTS)))


parser = argparse.ArgumentParser("make soak", description=__doc__)
parser.add_argument("--completed", type=int, default=5000)
wanted, outcomes, completed, memory = parser.parse_args().completed, Counter(), Counter(), []
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
# The caches are small enough to fill while warming up.
flags = "--max-requests", MAX_REQUESTS, "--kv-cache-mb", 64, "--image-cache-mb", 4, "--log-level", "warning"
keys = [word for tenant in TENANTS for word in ("--api-key", f"{tenant}:{tenant}")]
with Server(*traffic.MODELS, *flags, *keys, key=TENANTS[0]) as server:
    for until in (wanted // 5, wanted // 5 + wanted):
        try:
            asyncio.run(run(server.ready(), outcomes, completed, until))
        finally:
            print(dict(outcomes), dict(completed), sep="\n", flush=True)
        server.assert_serving()  # which also waits for every block to be free
        # Helpers come and go, and each has a limit of its own.
        each = [(one.cmdline()[-1], one.memory_info().rss // 10**6) for one in server.lasting_processes()]
        memory.append(sum(size for _, size in each))
        print(f"No block is held; {memory[-1]} MB, of which {each}", flush=True)
    failures = server.metric("errors_total") + server.metric("model_failures_total")
sys.exit(
    bool(outcomes.keys() - GOOD or failures or len(completed) < len(traffic.KINDS)) or memory[1] > 1.05 * memory[0]
)
