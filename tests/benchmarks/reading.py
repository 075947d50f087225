"""Reads drawn pictures at each detail, and with float32 weights and arithmetic, and counts their tiles."""

import io
import random
from itertools import product
from statistics import mean

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tests.benchmarks.load import stream
from tests.benchmarks.report import section, show
from tests.support.api import picture, to_proto, user
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode
from tests.support.servers import Server

WORDS = ["harbour", "pencil", "winter", "garden", "rocket", "silver", "market", "bridge", "candle", "forest"]
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "pink", "brown", "gray"]
HELD_OUT_SIZES = [(320, 240), (800, 600), (1280, 720), (480, 640)]
IMAGE_TOKEN, TILE_TOKENS = 49190, 64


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


def held_out_small_print():
    """Other sizes, grounds and wordings, half of them JPEG. No threshold of the tiler was chosen on these."""
    rng = random.Random(3)
    grounds = [("white", "black"), ("#1e2430", "#e0e0e0"), ("#f3e9c6", "#70604a"), (None, "black")]
    for (row, size), (column, (ground, ink)) in product(enumerate(HELD_OUT_SIZES), enumerate(grounds)):
        image, number = Image.new("RGB", size, ground) if ground else clouds(size, rng), str(rng.randrange(100, 10_000))
        text = f"Meet at the {rng.choice(WORDS)}, room {number}" if (row + column) % 4 < 2 else number
        place = rng.randrange(10, size[0] - 250), rng.randrange(10, size[1] - 30)
        ImageDraw.Draw(image).text(place, text, ink, ImageFont.load_default(rng.choice([9, 11, 13, 15])))
        yield as_jpeg(image) if (row + column) % 2 else image, NUMBER_QUESTION, number


def held_out_ordinary():
    """Large print and shapes, which need no more tiles than their size gives them."""
    rng = random.Random(4)
    for size, colour in zip(HELD_OUT_SIZES, COLOURS, strict=False):
        number, scene = str(rng.randrange(100, 10_000)), clouds(size, rng)
        ImageDraw.Draw(scene).regular_polygon((size[0] / 2, size[1] / 2, min(size) / 3), 3, fill=colour)
        yield as_jpeg(draw_text(number, size, background="#f3e9c6")), NUMBER_QUESTION, number
        yield as_jpeg(scene), "What colour is the triangle?", colour


def clouds(size, rng):
    """Soft shapes with grain, as in a photo."""
    shapes = Image.frombytes("L", (12, 9), rng.randbytes(12 * 9)).resize(size, Image.Resampling.BICUBIC)
    grain = Image.frombytes("L", size, rng.randbytes(size[0] * size[1]))
    return ImageOps.colorize(Image.blend(shapes, grain, 0.15), "#7fa8d0", "white")


def as_jpeg(image):
    return Image.open(io.BytesIO(encode(image, "JPEG", quality=75)))


def read(server, detail, image, question, answer):
    """Whether the reply holds the answer, and how many tiles the picture took."""
    message = user(picture(encode(image), detail), question)
    tiles = server.client.tokenize([to_proto(message)]).count(IMAGE_TOKEN) // TILE_TOKENS
    return answer in stream(server, messages=[message], max_tokens=16).text.lower(), tiles


def score(server, label, detail, cases):
    marks, tiles = zip(*(read(server, detail, *case) for case in cases), strict=True)
    show(label, [100 * mean(marks)], "%")
    show(f"{label}, mean tiles", [mean(tiles)])


def by_detail(rounds):
    with Server() as server:
        for title, pictures in (
            ("16 held-out pictures of small print", held_out_small_print),
            ("8 held-out pictures of large print and shapes", held_out_ordinary),
            ("40 drawn pictures", drawn_pictures),
        ):
            section(f"SmolVLM-256M, {title} read right")
            for detail in ("low", "auto", "high"):
                score(server.ready(), detail, detail, pictures())
    with Server("--weights", "fp16", "--ov-config", "KV_CACHE_PRECISION=f32") as server:
        score(server.ready(), "auto, uncompressed and in float32", "auto", drawn_pictures())
