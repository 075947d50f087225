import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.pictures import draw_text, encode
from vinotap_service.media.small_print import smallest_print


def write(image, text, size, place=(101, 53), ink="black"):
    """Returns the height of the ink."""
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).text(place, text, ink, font, anchor="lt")
    _, top, _, bottom = font.getbbox(text)
    return bottom - top


def blank(colour="white"):
    return Image.new("RGB", (640, 480), colour)


@pytest.mark.parametrize("size", [9, 12, 16, 24])
@pytest.mark.parametrize(("ink", "ground"), [("black", "white"), ("white", "navy"), ("#888", "#eee")])
def test_the_height_of_a_number(size, ink, ground):
    height = write(image := blank(ground), "4096", size, ink=ink)
    assert smallest_print(image) == pytest.approx(height, abs=1)


@pytest.mark.parametrize("place", [(0, 0), (612, 0), (0, 471), (612, 471)])
def test_print_in_a_corner(place):
    height = write(image := blank(), "4096", 12, place)
    assert smallest_print(image) == pytest.approx(height, abs=1)


@pytest.mark.parametrize("quality", [75, 90])
def test_the_ringing_of_a_jpeg_adds_no_height(quality):
    height = write(image := blank("#222"), "4096", 10, ink="#ddd")
    jpeg = Image.open(io.BytesIO(encode(image, "JPEG", quality=quality)))
    assert smallest_print(jpeg) == pytest.approx(height, abs=1)


def test_a_jagged_skyline_is_not_small_print():
    draw = ImageDraw.Draw(image := blank())
    draw.rectangle((0, 300, 640, 480), "black")
    for left in range(0, 640, 8):
        draw.rectangle((left, 292, left + 3, 300), "black")
    assert smallest_print(image) is None


def test_the_lowest_line_counts_however_short_it_is():
    image = blank()
    for row in range(8):
        write(image, "1234567890 " * 3, 28, (20, 20 + 40 * row))
    height = write(image, "365", 10, (500, 440))
    assert smallest_print(image) == pytest.approx(height, abs=1)


def test_short_letters_count_as_their_line():
    write(image := blank(), "Hill manner Hill", 20)
    assert smallest_print(image) >= write(blank(), "H", 20)


def test_large_print_shapes_and_rules_are_not_small_print():
    draw = ImageDraw.Draw(shapes := blank())
    draw.circle((200, 200), 150, "red")
    draw.circle((500, 60), 5, "black")
    draw.rectangle((400, 300, 600, 310), outline="black")
    draw.line((0, 400, 640, 440), "black")
    assert [smallest_print(one) for one in (draw_text(4096), draw_text("harbour"), shapes, blank())] == [None] * 4


@pytest.mark.parametrize("spread", [4, 8, 12, 16, 24, 64])
def test_texture_is_not_small_print(spread):
    rng = np.random.default_rng(0)
    patches = rng.uniform(0.5, 1.5, (60, 20)).repeat(8, axis=0).repeat(32, axis=1)
    assert smallest_print(Image.fromarray(rng.normal(128, spread * patches).clip(0, 255).astype(np.uint8))) is None


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (9000, 3), (17, 17)])
def test_any_shape_of_image(size):
    assert smallest_print(Image.new("RGB", size)) is None
