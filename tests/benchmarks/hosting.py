"""What serving several models costs: beside the first release, with two models busy, and over many reloads."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import vinotap
from tests.benchmarks.load import ask, random_tokens, stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import picture, user
from tests.support.models import TEXT_MODEL, VISION_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.release import COMMIT, released_code
from tests.support.servers import Server, wait_for

PLAIN = ("--speculation", "false")
_WINDOW_SECONDS = 6


def megabytes(processes, kind="rss"):
    """In "rss", a library that several processes share counts for each, and in "uss" for none."""
    return sum(getattr(process.memory_full_info(), kind) for process in processes) / 1e6


@contextmanager
def old_and_new(model):
    with Server(model, *PLAIN, PYTHONPATH=released_code()) as old, Server(model, *PLAIN) as new:
        yield old.ready(), new.ready()


def speed_against_the_release(rounds):
    def rate(server, streams, length):
        bodies = [{"prompt": random_tokens(16), "max_tokens": length, "ignore_eos": True} for _ in range(streams)]
        return streams * length / stream_together(server, bodies)[0]

    with old_and_new(TEXT_MODEL) as servers:
        for streams, length in (1, 96), (16, 48):
            section(f"135M beside {COMMIT}, {streams} streams")
            # The order alternates, so that neither always runs on the other's warm caches.
            runs = [{one: rate(one, streams, length) for one in servers[:: (-1) ** n]} for n in range(4 * rounds + 1)]
            before, now = ([run[one] for run in runs[1:]] for one in servers)
            show(COMMIT, before, "tokens/s")
            show("now", now, "tokens/s")
            show_ratio("share of the release's speed", now, before)


def memory_against_the_release(rounds):
    for model, parts in (TEXT_MODEL, ()), (VISION_MODEL, (picture(number_png(7)),)):
        with old_and_new(model) as servers:
            section(f"{model} beside {COMMIT}, the memory of all processes")
            for label, options in ("after a chat", {}), ("and after a grammar", {"guided_regex": "[0-9]+"}):
                for server in servers:
                    stream(server, messages=[user(*parts, NUMBER_QUESTION)], max_tokens=4, **options)
                for kind in "rss", "uss":
                    before, now = (megabytes(server.processes(), kind) for server in servers)
                    show(f"{label}, {kind}: {COMMIT}", [before], "MB")
                    show(f"{label}, {kind}: more now", [now - before], "MB")


def two_models(rounds):
    async def rates(server, streams):
        """Tokens a second of each model, while each has this many streams."""
        body = {"ignore_eos": True, "max_tokens": 4000}
        calls = [
            asyncio.create_task(ask(server, model=model, prompt=random_tokens(16), **body))
            for model, count in streams.items()
            for _ in range(count)
        ]
        counts = []
        for seconds in (2, _WINDOW_SECONDS):
            await asyncio.sleep(seconds)
            counts.append(
                [(time.perf_counter(), server.metric("generated_tokens_total", model=one)) for one in streams]
            )
        for call in calls:
            call.cancel()
        return [(last - first) / (end - start) for (start, first), (end, last) in zip(*counts, strict=True)]

    section("16 streams of 135M beside one stream of SmolVLM-256M")
    with Server(TEXT_MODEL, VISION_MODEL, *PLAIN) as server:
        cases, runs = ({TEXT_MODEL: 16}, {TEXT_MODEL: 16, VISION_MODEL: 1}, {VISION_MODEL: 1}), []
        for _ in range(rounds):
            runs.append([rate for case in cases for rate in asyncio.run(rates(server.ready(), case))])
    busy_alone, busy, lone, lone_alone = zip(*runs, strict=True)
    show("the 16 streams alone", busy_alone, "tokens/s")
    show("the one stream alone", lone_alone, "tokens/s")
    show_ratio("the 16 streams keep", busy, busy_alone)
    show_ratio("the one stream keeps", lone, lone_alone)
    show("lost to switching", [1 - run[1] / run[0] - run[2] / run[3] for run in runs])


def reloads(rounds):
    def talk():
        answered = 0
        while not over.wait(0.05):
            answered += bool(client.generate_unary([vinotap.user("Hi")], model=TEXT_MODEL, max_tokens=4).choices)
        return answered

    def unloaded():
        client.unload_model(TEXT_MODEL)
        wait_for(lambda: not service.children())
        return megabytes([service]), service.num_fds()

    section("135M, loaded and unloaded 50 times under traffic")
    with Server(TEXT_MODEL, VISION_MODEL, "--preload", "false") as server, ThreadPoolExecutor(2) as pool:
        client = server.ready().client.replicas()[0]
        service, marks, seconds = psutil.Process(client.status().pid), [], []
        marks.append(unloaded())
        for count in (5, 45):
            over = threading.Event()
            talks = [pool.submit(talk) for _ in range(2)]
            for _ in range(count):
                began = time.perf_counter()
                client.load_model(TEXT_MODEL)
                seconds.append(time.perf_counter() - began)
                client.unload_model(TEXT_MODEL)
            over.set()
            show(f"requests answered in {count} rounds", [sum(one.result() for one in talks)])
            marks.append(unloaded())
    show("a load", seconds, "s")
    for label, (memory, descriptors) in zip(("before any load", "after 5", "after 50"), marks, strict=True):
        show(f"the service {label}", [memory], "MB")
        show(f"its open files and sockets {label}", [descriptors])
