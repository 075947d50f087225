"""Automatic detail zooms in on small print, with what the context and the budget have to spare."""

from dataclasses import replace

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support import models
from tests.support.api import GrpcApi, picture, read_number, to_proto, user
from tests.support.pictures import NUMBER_QUESTION, encode, number_png
from vinotap_service.budgets.costs import CostModel
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.tasks.generate.request import Budget, Request
from vinotap_service.worker.protocol import Outlook

IMAGE_TOKEN = 49190


def small_print(number, size=(640, 480), font_size=12):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((90, 70), str(number), "black", ImageFont.load_default(font_size))
    return encode(image)


def tokens_of(service, *parts):
    return list(service.client.tokenize([to_proto(user(*parts))]))


def test_small_print_is_read_that_one_tile_misreads(vision_service):
    api, source = GrpcApi(vision_service), small_print(3083, (1280, 720), font_size=14)
    assert "3083" in read_number(api, source)
    assert "3083" not in read_number(api, source, "low")


@pytest.mark.parametrize(("detail", "tiles"), [("low", 1), ("auto", 5), ("high", 13)])
def test_only_automatic_detail_zooms(vision_service, detail, tiles):
    assert tokens_of(vision_service, picture(small_print(365), detail)).count(IMAGE_TOKEN) == 64 * tiles


def test_a_zoom_takes_no_more_than_three_quarters_of_the_context(vision_service):
    context, image = vision_service.client.models()[0].context_length, picture(small_print(365))
    spare = context * 3 // 4 - len(tokens_of(vision_service, image, "a"))
    for words, tiles in ((spare, 5), (spare + 1, 1)):
        assert tokens_of(vision_service, image, "a" + " a" * words).count(IMAGE_TOKEN) == 64 * tiles


def test_the_latest_picture_gets_the_room_that_is_left(vision_service):
    context, source = vision_service.client.models()[0].context_length, small_print(365)
    filler = " a" * (context * 3 // 4 - 600)
    tokens = tokens_of(vision_service, picture(source), picture(source), picture(number_png(7)), filler)
    assert tokens == tokens_of(vision_service, picture(source, "low"), picture(source), picture(number_png(7)), filler)
    assert tokens.count(IMAGE_TOKEN) == 64 * (1 + 5 + 1)


class SlowPrefill(CostModel):
    """A second for each token of the prompt, so that the choice does not hang on this machine's speed."""

    def step(self, variant, spans):
        return sum(length for _, length in spans)


class IdleEngine:
    active, has_jobs = (), False

    def slowdown(self, job):
        return 1

    async def outlook(self, candidates):
        return Outlook(SlowPrefill(), [(0, 0)] * len(candidates), {})


@pytest.fixture(scope="module")
def stages():
    return models.Stages(models.load(models.VISION_MODEL))


@pytest.mark.slow
def test_a_zoom_leaves_room_for_max_tokens(stages):
    def prompt(max_tokens):
        message = Message("user", (Picture(small_print(365)), NUMBER_QUESTION))
        return stages.job(Request([message], sampling=SamplingOptions(max_tokens=max_tokens))).prompt

    room = stages.card.context_length - len(prompt(1).tokens)
    assert [len(prompt(max_tokens).tiles) for max_tokens in (room, room + 1)] == [5, 1]


@pytest.mark.slow
def test_a_deadline_gives_up_the_zoom_before_the_other_tiles(stages):
    stages.model.engine = IdleEngine()
    message = Message("user", (Picture(small_print(365, (1920, 1080))), NUMBER_QUESTION))
    request = Request([message], sampling=SamplingOptions(max_tokens=1))
    fitted = [stages.fit(replace(request, budget=Budget(1000 * seconds))) for seconds in (2000, 700, 200)]
    assert [(len(one.jobs[0].prompt.tiles), one.plan.given_up) for one in fitted] == [
        (13, ()),
        (7, ("picture_tiles",)),
        (1, ("picture_tiles",)),
    ]
