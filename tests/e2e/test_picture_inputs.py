"""Images through gRPC and HTTP, decoded by real helper processes."""

import numpy as np
import pytest
from PIL import Image

from tests.support.api import picture, read_number, user
from tests.support.pictures import draw_text, encode, number_png
from tests.support.servers import Handler, http_server


@pytest.fixture(scope="module")
def phone_photo():
    grain = np.random.default_rng(0).integers(0, 40, (3024, 4032, 3))
    upright = Image.fromarray((np.asarray(draw_text(582, (4032, 3024))) * 0.8 + grain).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", quality=95, exif=exif)


def test_a_phone_photo(vision, phone_photo):
    assert len(phone_photo) > 4 * 2**20
    assert "582" in read_number(vision, phone_photo, "low")


def test_a_cut_off_upload_is_refused_by_its_place(vision):
    refusal = vision.refusal([user(picture(number_png(731)), "and", picture(number_png(731)[:100]))])
    assert (refusal.status, refusal.code, refusal.param) == (400, "invalid_image", "messages[0].content[2]")


class Site(Handler):
    def do_GET(self):
        if self.path == "/number":
            self.reply(200, number_png(731), Content_Type="text/plain")
        else:
            self.server.seen.append(self.path)
            self.reply(302, Location=f"http://127.0.0.2:{self.server.server_port}/number")


def test_urls(vision):
    with http_server(Site) as site:
        assert "731" in read_number(vision, f"http://127.0.0.1:{site.server_port}/number")
        refusal = vision.refusal([user(picture(f"http://127.0.0.1:{site.server_port}/redirect"))])
    assert (refusal.status, refusal.code) == (400, "image_fetch_failed")
    assert "127.0.0.2 is not at a public address" in refusal.message
