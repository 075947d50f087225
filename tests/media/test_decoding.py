import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tests.support.pictures import draw_text, encode, png_claiming
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.decoding import decode_picture, open_picture

CARD = draw_text("47", (192, 128))
GREY = CARD.convert("L")
CLEAR = draw_text("47", (192, 128), "RGBA", (0, 0, 0, 0))


def decode(data):
    return decode_picture(open_picture(data, "picture 2", 128), "picture 2")


def assert_shows(data, expected):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean() < 2


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def palette_with_clear_black():
    image = GREY.point(lambda value: value < 128).convert("P")
    image.putpalette([0, 0, 0, 0, 0, 0])
    return encode(image, transparency=0)


FILES = {
    "grey JPEG": lambda: encode(GREY, "JPEG"),
    "CMYK JPEG": lambda: encode(CARD.convert("CMYK"), "JPEG"),
    "WebP": lambda: encode(CARD, "WEBP"),
    "AVIF": lambda: encode(CARD, "AVIF"),
    "HEIC": lambda: encode(CARD, "HEIF"),
    "BMP": lambda: encode(CARD, "BMP"),
    "TIFF": lambda: encode(CARD, "TIFF"),
    "animated GIF": lambda: encode(CARD, "GIF", save_all=True, append_images=[ImageOps.invert(CARD)]),
    "animated WebP": lambda: encode(CARD, "WEBP", save_all=True, append_images=[ImageOps.invert(CARD)]),
    "16-bit PNG": lambda: encode(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)),
    "float TIFF": lambda: encode(Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF"),
    "clear RGBA": lambda: encode(CLEAR),
    "clear grey": lambda: encode(CLEAR.convert("LA")),
    "clear WebP": lambda: encode(CLEAR, "WEBP"),
    "clear palette": palette_with_clear_black,
    "damaged profile": lambda: encode(CARD, "JPEG", icc_profile=b"nonsense"),
    "damaged EXIF": lambda: encode(CARD, "JPEG", exif=b"Exif\0\0nonsense"),
    "sRGB profile": lambda: encode(
        CARD, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_model_sees_what_a_viewer_shows(kind):
    assert_shows(FILES[kind](), CARD)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_photo_taken_sideways_is_upright(kind):
    assert_shows(encode(CARD.transpose(Image.Transpose.ROTATE_90), kind, exif=oriented(6).tobytes()), CARD)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    data = encode(Image.new("RGB", (8, 8), "red"), icc_profile=red_and_blue_swapped)
    assert_shows(data, Image.new("RGB", (8, 8), "blue"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF"])
@pytest.mark.parametrize("length", [0, 100, -60])
def test_a_cut_off_file_is_refused_by_name(kind, length):
    with pytest.raises(RequestError, match="picture 2") as caught:
        decode(encode(CARD, kind)[:length])
    assert caught.value.reason is Reason.INVALID_IMAGE


def test_a_format_that_would_run_a_program_is_refused():
    with pytest.raises(RequestError, match="is not a whole JPEG"):
        decode(encode(CARD, "EPS"))


def test_the_size_limit_is_checked_on_the_header():
    assert open_picture(png_claiming(16_000, 8000), "picture", 128).size == (16_000, 8000)
    with pytest.raises(RequestError, match="--max-image-megapixels"):
        open_picture(png_claiming(16_000, 8001), "picture", 128)
