"""How vinotap alone behaves: with history, with sampling, beside large inputs, and at ten times the size."""

import asyncio
import time
from itertools import pairwise

from PIL import Image

from tests.benchmarks.load import ask, random_tokens, stream, stream_together
from tests.benchmarks.report import section, show, show_ratio
from tests.support.api import picture, user
from tests.support.models import TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, encode
from tests.support.servers import Server

PLAIN = ("--speculation", "false")


def next_turn(rounds):
    section("135M, first token after 1,500 tokens of history")
    with Server(TEXT_MODEL) as server:

        def one_round():
            history = random_tokens(1500)
            return [stream(server, prompt=history + random_tokens(24), max_tokens=1).total for _ in range(2)]

        server.ready()
        cold, warm = zip(*[one_round() for _ in range(rounds + 1)][1:], strict=True)
    show("cold", cold, "s")
    show("the next turn", warm, "s")
    show_ratio("sooner", cold, warm)


def sampling(rounds):
    section("135M, 16 streams of stories")
    with Server(TEXT_MODEL, *PLAIN) as server:

        def rate(**options):
            chats = [[user(f"Tell story {index}.")] for index in range(16)]
            bodies = [{"messages": chat, "max_tokens": 64, "ignore_eos": True, **options} for chat in chats]
            return 16 * 64 / stream_together(server, bodies)[0]

        server.ready()
        pairs = [(rate(), rate(temperature=0.8, top_p=0.95)) for _ in range(rounds + 1)]
    greedy, sampled = zip(*pairs[1:], strict=True)
    show("greedy", greedy, "tokens/s")
    show("temperature 0.8, top_p 0.95", sampled, "tokens/s")
    show_ratio("share of the greedy speed", sampled, greedy)


def smoothness(rounds):
    section("SmolVLM-256M, a stream's longest pause as a share of the time that another request takes to come in")
    intruders = {
        "a prompt of 4,000 tokens": lambda _: {"prompt": random_tokens(4000)},
        "a picture of 13 tiles": lambda n: {"messages": [user(picture(_mottled(n), "high"), NUMBER_QUESTION)]},
    }
    with Server(*PLAIN) as server:
        for name, body in intruders.items():
            show(name, [asyncio.run(_longest_pause(server.ready(), body(index))) for index in range(rounds)])


def _mottled(seed):
    """No two tiles are alike, so none comes from the cache."""
    return encode(Image.effect_noise((640, 480), 40 + seed).convert("RGB"))


async def _longest_pause(server, body):
    pieces = []
    counting = {"prompt": "1, 2, 3, 4, 5,", "ignore_eos": True, "on_piece": lambda: pieces.append(time.perf_counter())}
    running = asyncio.create_task(ask(server, **counting))
    while len(pieces) < 4:
        await asyncio.sleep(0.01)
    seconds = (await ask(server, max_tokens=1, **body)).total
    running.cancel()
    return max(later - earlier for earlier, later in pairwise(pieces)) / seconds


def ten_times(rounds):
    for streams, length in ((4, 128), (4, 1280), (40, 128)):
        section(f"135M, {streams} streams of {length} tokens in and 32 out")
        with Server(TEXT_MODEL, *PLAIN, "--max-requests", 64) as server:

            def seconds(streams=streams, length=length):
                bodies = [
                    {"prompt": random_tokens(length), "max_tokens": 32, "ignore_eos": True} for _ in range(streams)
                ]
                return stream_together(server.ready(), bodies)[0]

            show("time", [seconds() for _ in range(rounds)], "s")
            show("memory of all processes", [sum(one.memory_info().rss for one in server.processes()) / 1e9], "GB")
