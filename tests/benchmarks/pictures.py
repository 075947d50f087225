"""The default model at the default settings."""

import random
import threading
import time
from base64 import b64encode

from tests.benchmarks.contenders import Peer, prepared
from tests.benchmarks.hosting import old_and_new
from tests.benchmarks.load import stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import picture, user
from tests.support.models import VISION_MODEL
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode, number_png
from tests.support.release import COMMIT
from tests.support.servers import Server


def against_optimum(rounds):
    section("SmolVLM-256M, a 640x480 picture, to the first token")
    with Server() as server, Peer("optimum", prepared(VISION_MODEL)) as optimum:

        def one_round(number):
            data, questions = number_png(number), (NUMBER_QUESTION, "What colour is the text?")
            ours = [stream(server, messages=[user(picture(data), one)], max_tokens=2).arrivals[0] for one in questions]
            return *ours, optimum.run([{"picture": b64encode(data).decode(), "question": questions[0]}], 1).first

        server.ready()
        new, again, theirs = zip(*[one_round(number) for number in range(rounds + 1)][1:], strict=True)
    show("a new picture", new, "s")
    show("the same picture again", again, "s")
    show("optimum-intel, either", theirs, "s")
    show_ratio("a new one, sooner than optimum-intel", theirs, new)
    show_ratio("the same one, sooner than a new one", new, again)


def against_the_release(rounds):
    def answer(server, number):
        return stream(server, messages=[user(picture(number_png(number)), NUMBER_QUESTION)], max_tokens=2)

    section(f"SmolVLM-256M beside {COMMIT}, a new 640x480 picture, to the first token")
    with old_and_new(VISION_MODEL) as servers:
        runs = [{one: answer(one, 100 + n) for one in servers[:: (-1) ** n]} for n in range(3 * rounds + 1)][1:]
    before, now = ([run[one].arrivals[0] for run in runs] for one in servers)
    for name, server, seconds in zip((COMMIT, "now"), servers, (before, now), strict=True):
        show(name, seconds, "s")
        show(f"{name}: the prompt", [run[server].usage["prompt_tokens"] for run in runs], "tokens")
    show_ratio("sooner than the release", before, now)


def peak_memory(rounds):
    section("Resident memory of all processes, summed")
    rng, samples, done = random.Random(0), [], threading.Event()

    def tokens(count):
        return [rng.randrange(100, 20_000) for _ in range(count)]

    with Server() as server:
        processes = server.ready().processes()

        def sample():
            while not done.wait(0.02):
                samples.append(sum(process.memory_info().rss for process in processes) / 1e9)

        (sampler := threading.Thread(target=sample)).start()
        photo = encode(draw_text(582, (4032, 3024)), "JPEG")
        pictures = [photo, *map(number_png, range(7))]
        bodies = [{"messages": [user(picture(data), NUMBER_QUESTION)]} for data in pictures]
        bodies += [{"prompt": tokens(400), "ignore_eos": True} for _ in range(24)]
        try:
            stream(server, prompt=tokens(8000), max_tokens=4)
            stream_together(server, [{**body, "max_tokens": 32} for body in bodies])
        finally:
            done.set()
            sampler.join()
    show("when ready", samples[:1], "GB")
    show("peak: a full context, then 32 requests at once", [max(samples)], "GB")


def warm_start(rounds):
    section("From `vinotap serve` to a healthy gateway, with the model prepared")
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        with Server() as server:
            # `ready` polls ever more slowly, which would add up to 0.4 s. Reading the log costs the server nothing.
            while "Loaded " not in server.log and server.process.poll() is None:
                time.sleep(0.02)
            server.ready()
            times.append(time.perf_counter() - start)
    show("ready after", times[1:], "s")
