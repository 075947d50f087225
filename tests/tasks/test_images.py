"""Images in a chat. tests/media/ checks the decoded pixels and the guard on URLs."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support.api import picture, read_number, to_proto, user
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode, number_png

IMAGE_TOKEN = 49190


def test_black_text_on_a_clear_background(vision):
    assert "364" in read_number(vision, encode(draw_text(364, mode="RGBA", background=(0, 0, 0, 0))))


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "CMYK"), ("AVIF", "RGB"), ("HEIF", "RGB")])
def test_a_format_is_known_by_content_and_not_by_label(vision, kind, mode):
    assert "295" in read_number(vision, encode(draw_text(295).convert(mode), kind))


def test_the_same_words_with_another_picture(vision):
    def ask(colour):
        card = picture(encode(Image.new("RGB", (64, 64), colour)))
        return vision.ask([opening, user(card, "What colour is this?")])

    opening = {"role": "system", "content": uuid.uuid4().hex[:8]}
    cold = {colour: ask(colour) for colour in ("red", "blue")}
    assert all(colour in reply.text.lower() and reply.cached_tokens == 0 for colour, reply in cold.items())
    order = ["red", "blue", "red", "blue"]
    with ThreadPoolExecutor(4) as pool:
        for colour, reply in [
            *zip(order, map(ask, order), strict=True),
            *zip(order, pool.map(ask, order), strict=True),
        ]:
            assert reply.text == cold[colour].text
            assert reply.cached_tokens >= 64


def test_several_pictures_in_any_turn(vision):
    first, second = picture(number_png(731)), picture(number_png(48))
    messages = [user(first, first, "Look."), {"role": "assistant", "content": "Yes."}, user(second, "And this number?")]
    assert vision.server.client.tokenize([to_proto(message) for message in messages]).count(IMAGE_TOKEN) == 3 * 64
    assert vision.ask(messages, max_tokens=1).prompt_tokens > 3 * 64
    assert "48" in vision.ask([user("Hello."), messages[1], user(second, NUMBER_QUESTION)]).text


def test_a_typed_image_tag_takes_no_pictures_place(vision):
    for parts, count in (((), 0), ((picture(number_png(731)),), 64)):
        messages = [user("Which tag replaced <image>?", *parts)]
        tokens = vision.server.client.tokenize([to_proto(message) for message in messages])
        assert tokens.count(IMAGE_TOKEN) == count
        assert vision.ask(messages, max_tokens=1).prompt_tokens == len(tokens)


def test_detail_sets_the_number_of_tiles(vision_service):
    for detail, tiles in (("low", 1), ("auto", 7), ("high", 13)):
        message = to_proto(user(picture(number_png(1, (1920, 1080)), detail)))
        assert vision_service.client.tokenize([message]).count(IMAGE_TOKEN) == 64 * tiles


def test_a_text_model_refuses_a_picture(text):
    refusal = text.refusal([user("Hi", picture(number_png(1)))])
    assert (refusal.status, refusal.code, refusal.param) == (400, "unsupported", "messages[0].content[1]")
