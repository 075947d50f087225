import random
from unittest.mock import MagicMock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.models import VISION_MODEL, checkpoint
from vinotap_service.media.tiling import Zoom
from vinotap_service.models.families.smolvlm import SmolVlm
from vinotap_service.models.families.smolvlm_tiler import SmolVlmTiler
from vinotap_service.models.store.folder import ModelFolder


@pytest.fixture(scope="module")
def tiler():
    return SmolVlmTiler(ModelFolder(checkpoint(VISION_MODEL), VISION_MODEL))


@pytest.mark.parametrize(
    ("size", "auto", "high"),
    [
        ((640, 480), 1, 13),
        ((1024, 1024), 1, 17),
        ((1280, 1024), 5, 17),
        ((1920, 1080), 7, 13),
        ((1080, 1920), 7, 13),
        ((2048, 512), 4, 5),
        ((4032, 3024), 13, 13),
        ((1, 1), 1, 17),
        ((3, 3), 1, 17),
        ((1, 5000), 1, 5),
        ((9000, 3), 1, 5),
    ],
)
def test_tiles_for_each_detail(tiler, size, auto, high):
    for detail, count in (("low", 1), ("auto", auto), ("high", high)):
        layout = tiler.lay_out(Image.new("RGB", size, (10, 20, 30)), detail)
        assert len(layout.tiles) == count
        assert layout.text.count("<image>") == tiler.count_tokens(*size, detail) == 64 * count
        for pixels, _ in layout.tiles:
            assert pixels.shape == (3, 512, 512)
            assert pixels[:, 100, 100].tolist() == [10, 20, 30]


def test_auto_by_size_alone_never_enlarges_and_never_passes_high(tiler):
    rng = random.Random(0)
    for _ in range(2000):
        width, height = rng.randint(1, 5000), rng.randint(1, 5000)
        auto = tiler.count_tokens(width, height, "auto")
        assert auto <= 64 * max(1, width * height // 512**2)
        assert auto <= tiler.count_tokens(width, height, "high")


def with_print(size, font_size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((40, 30), "4096", "black", ImageFont.load_default(font_size))
    return image


@pytest.mark.parametrize(
    ("size", "font_size", "tiles"),
    [
        ((640, 480), 14, 5),
        ((640, 480), 8, 10),
        ((480, 640), 14, 5),
        ((1280, 720), 20, 5),
        ((1280, 720), 14, 7),
        ((1280, 720), 8, 13),
        ((1920, 1080), 12, 13),
        ((1500, 100), 14, 4),
    ],
)
def test_smaller_print_gets_a_closer_zoom(tiler, size, font_size, tiles):
    zoom = tiler.zoom_for(image := with_print(size, font_size))
    layout = tiler.lay_out_zoomed(image, zoom)
    assert (len(layout.tiles), layout.text) == (tiles, zoom.text)
    assert tiler.count_tokens(*size, "auto") < 64 * tiles <= tiler.count_tokens(*size, "high")


@pytest.mark.parametrize(
    ("size", "font_size"),
    [((640, 480), 160), ((640, 480), 20), ((320, 240), 10), ((1920, 1080), 20), ((4032, 3024), 12)],
)
def test_no_zoom_where_print_is_legible_or_detail_is_already_high(tiler, size, font_size):
    assert tiler.zoom_for(with_print(size, font_size)) is None


@pytest.fixture(scope="module")
def processor():
    return Idefics3ImageProcessorPil.from_pretrained(checkpoint(VISION_MODEL))


@pytest.mark.parametrize("seed", range(24))
def test_tiles_have_the_pixels_that_transformers_would_give(tiler, processor, seed):
    rng = np.random.default_rng(seed)
    width, height = [(1, 3000), (3000, 2), (512, 512), (640, 480)][seed] if seed < 4 else rng.integers(9, 1500, 2)
    image, edge = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)), 512 * (1 + seed % 4)
    for layout, sizing in [
        (tiler.lay_out_zoomed(image, Zoom(edge, "")), {"size": {"longest_edge": edge}}),
        (tiler.lay_out(image, "low"), {"do_resize": False, "do_image_splitting": False}),
    ]:
        expected = processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **sizing
        )
        assert np.array_equal([pixels for pixels, _ in layout.tiles], expected["pixel_values"][0])
        assert layout.text.count("_col_1>") == expected["rows"][0][0]


def test_the_encoder_gets_the_pixel_values_that_transformers_would_give(processor):
    family = SmolVlm(ModelFolder(checkpoint(VISION_MODEL), VISION_MODEL), MagicMock())
    family.encode(tile := family.sample_tile())
    [inputs] = family._encoder.infer.call_args.args
    scaled = processor.rescale(tile.pixels, processor.rescale_factor)
    expected = processor.normalize(scaled, processor.image_mean, processor.image_std)
    assert np.array_equal(inputs["pixel_values"][0], expected)
