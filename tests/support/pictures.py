"""Pictures drawn on the spot."""

import io
import struct
import zlib

import pillow_heif
from PIL import Image, ImageDraw, ImageFont

pillow_heif.register_heif_opener()

NUMBER_QUESTION = "What number is written here?"


def draw_text(text, size=(640, 480), mode="RGB", background="white"):
    image = Image.new(mode, size, background)
    font = ImageFont.load_default(min(size) // 3)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), str(text), font=font, fill="black", anchor="mm")
    return image


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def number_png(number, size=(640, 480)):
    return encode(draw_text(number, size))


def png_claiming(width, height):
    """A tiny file whose header says that it is this large."""
    data = encode(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
