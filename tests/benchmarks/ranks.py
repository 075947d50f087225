"""What each rank costs and is worth, and what the power modes spend."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

from tests.benchmarks.load import random_tokens, stream
from tests.benchmarks.report import section, show, show_ratio
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.servers import Server, run_vinotap

RANKS = (16, 14, 12, 8, 4)


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in server.processes())


def manual_perplexity(server, rank):
    """On Python's reference manual, which is nothing like the text that the ranks were fitted on."""
    options = {"max_tokens": 0, "echo": True, "logprobs": True, "budget": {"active_rank_override": rank}}
    replies = [server.client.generate_unary(PROSE[at : at + 2000], **options) for at in range(0, 10_000, 2000)]
    return math.exp(-mean(one.token.logprob for reply in replies for one in reply.choices[0].logprobs[1:]))


def fitted_on_the_manual(rounds):
    section("135M, fitted on Python's manual: perplexity on its unseen pieces")
    export = run_vinotap("prepare", TEXT_MODEL).stdout.strip()
    with tempfile.TemporaryDirectory() as folder:
        # Topics repeat each other, and an unseen piece must not be in the calibration too.
        paragraphs = dict.fromkeys(" ".join(one.split()) for text in topics.values() for one in text.split("\n\n"))
        Path(folder, "text").write_text(" ".join(paragraphs))
        with Server(export, "--ranks", "12,8", "--calibration", f"{folder}/text", "--cache-dir", folder) as server:
            for one in server.ready().client.telemetry().ranks:
                show(f"rank {one.rank}", [one.perplexity])


def by_rank(rounds):
    with Server(TEXT_MODEL, "--ranks", ",".join(map(str, RANKS)), "--speculation", "false") as server:

        def write(**options):
            return stream(server, prompt=random_tokens(32), max_tokens=64, ignore_eos=True, **options)

        built = {one.rank: one for one in server.ready().client.telemetry().ranks}
        rates = zip(*([write(active_rank_override=rank).rate for rank in RANKS] for _ in range(rounds)), strict=True)
        rates = dict(zip(RANKS, rates, strict=True))
        for rank in RANKS:
            section(f"135M, rank {rank}")
            show("one stream", rates[rank], "tokens/s")
            show_ratio("as fast as rank 16", rates[rank], rates[16])
            show("perplexity on its own unseen writing", [built[rank].perplexity])
            show("top tokens there as at rank 16", [100 * built[rank].top_token_agreement], "%")
            show("perplexity on Python's manual", [manual_perplexity(server, rank)])
    with Server(TEXT_MODEL, "--ranks", "12,8", "--speculation", "false") as server:

        def spend(mode):
            before, reply = cpu_seconds(server), write(headers={"x-power-mode": mode})
            return cpu_seconds(server) - before, reply.last["vinotap"]["rank"]

        section("135M with ranks 12 and 8, 32 tokens in and 64 out")
        server.ready()
        eco, full = zip(*((spend("eco-battery"), spend("max-perf")) for _ in range(rounds)), strict=True)
        for mode, runs in ("eco-battery", eco), ("max-perf", full):
            show(f"{mode}, CPU time of all processes", [seconds for seconds, _ in runs], "s")
            show(f"{mode}, rank", [rank for _, rank in runs])
        show_ratio("eco-battery's share", [seconds for seconds, _ in eco], [seconds for seconds, _ in full])
