"""Reads 40 drawn pictures at each detail, and with float32 weights and arithmetic."""

import random

from PIL import Image, ImageDraw, ImageFont

from tests.benchmarks.load import stream
from tests.benchmarks.report import section, show
from tests.support.api import picture, user
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode
from tests.support.servers import Server

WORDS = ["harbour", "pencil", "winter", "garden", "rocket", "silver", "market", "bridge", "candle", "forest"]
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "pink", "brown", "gray"]


def drawn_pictures():
    """Each with its question and its answer."""
    rng = random.Random(0)
    for index, (word, colour) in enumerate(zip(WORDS, COLOURS, strict=True)):
        number, small_number = str(rng.randrange(100, 10_000)), str(rng.randrange(100, 10_000))
        circle, small_print = Image.new("RGB", (640, 480), "white"), Image.new("RGB", (640, 480), "white")
        ImageDraw.Draw(circle).circle((320, 240), 150, colour)
        place, font = (rng.randrange(40, 500), rng.randrange(40, 420)), ImageFont.load_default(10 + 2 * index)
        ImageDraw.Draw(small_print).text(place, small_number, "black", font)
        yield draw_text(number), NUMBER_QUESTION, number
        yield draw_text(word), "What word is written here?", word
        yield circle, "What colour is the circle?", colour
        yield small_print, NUMBER_QUESTION, small_number


def score(server, detail):
    def is_read(image, question, answer):
        return (
            answer
            in stream(server, messages=[user(picture(encode(image), detail), question)], max_tokens=16).text.lower()
        )

    marks = [is_read(*case) for case in drawn_pictures()]
    return 100 * sum(marks) / len(marks)


def by_detail(rounds):
    section("SmolVLM-256M, 40 drawn pictures read right")
    with Server() as server:
        for detail in ("auto", "high"):
            show(detail, [score(server.ready(), detail)], "%")
    with Server("--weights", "fp16", "--ov-config", "KV_CACHE_PRECISION=f32") as server:
        show("auto, uncompressed and in float32", [score(server.ready(), "auto")], "%")
