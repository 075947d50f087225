"""Decodes a picture file into what a picture viewer shows: upright 8-bit sRGB on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from vinotap_service import installation
from vinotap_service.errors import Reason, RequestError, gist, over_limit

Image.MAX_IMAGE_PIXELS = None  # open_picture has its own, settable limit

# Pillow knows more formats, but some of them run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_SRGB = ImageCms.createProfile("sRGB")

if installation.has_extra("heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()


def open_picture(data: bytes, field: str, max_megapixels: float) -> Image.Image:
    """Reads the header only."""
    reads_heif = installation.has_extra("heif")
    if not reads_heif and _is_heif(data):
        problem = f"{field} is a HEIC picture. Send a JPEG or a PNG, or have the operator install"
        raise RequestError(Reason.UNSUPPORTED, f"{problem} {installation.advice('heif')}.", field)
    with blaming(field):
        image = Image.open(io.BytesIO(data), formats=(*_FORMATS, "HEIF") if reads_heif else _FORMATS)
    require_megapixels(image.size, field, max_megapixels)
    return image


def _is_heif(data: bytes) -> bool:
    """AVIF has the same container and may have one of the same brands, but then lists its own too."""
    box = data[: min(int.from_bytes(data[:4]), 256)]
    return box[4:8] == b"ftyp" and box[8:12] in _HEIF_BRANDS and not (b"avif" in box or b"avis" in box)


def require_megapixels(size: tuple[int, int], field: str, limit: float, where: str = "") -> None:
    if (megapixels := size[0] * size[1] / 1e6) > limit:
        what = f"{megapixels:.4g} megapixels ({size[0]}x{size[1]}){where}"
        raise over_limit(field, what, limit, "--max-image-megapixels")


def decode_picture(image: Image.Image, field: str) -> Image.Image:
    """Decodes the current frame of an opened picture."""
    with blaming(field):
        image.load()
        with suppress(Exception):  # viewers show a picture whose metadata is damaged
            ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        image = _to_8_bits(image)
        if not image.has_transparency_data:
            return _to_srgb(image, profile)
        image = image.convert("RGBA")
        canvas = Image.new("RGB", image.size, "white")
        canvas.paste(_to_srgb(image.convert("RGB"), profile), mask=image.getchannel("A"))
        return canvas


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that is damaged or does not fit
            return ImageCms.profileToProfile(image, io.BytesIO(profile), _SRGB, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        message = f"{field} is not a whole JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF picture."
        raise RequestError(Reason.INVALID_IMAGE, message, field) from None
    except Exception as error:  # each decoder has exceptions of its own
        raise RequestError(Reason.INVALID_IMAGE, f"{field} cannot be decoded: {gist(error)}.", field) from None
