"""PDF and TIFF files made on the spot."""

import io
import textwrap
import zlib

import pypdf
from PIL import Image
from pypdf.generic import NameObject, StreamObject
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from tests.support.pictures import draw_text, encode

_MARGIN = 72  # points


def pdf(*pages, size=A4, font="Helvetica", font_size=11):
    """A page is a text, a Pillow image that fills it, a function that draws on reportlab's canvas, or None if blank."""
    buffer = io.BytesIO()
    canvas = Canvas(buffer, size, invariant=True)
    for page in pages:
        canvas.setFont(font, font_size)
        if isinstance(page, str):
            text = canvas.beginText(_MARGIN, size[1] - _MARGIN)
            text.textLines([line for paragraph in page.splitlines() for line in textwrap.wrap(paragraph, 80)])
            canvas.drawText(text)
        elif isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        elif page:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def scan(text, size=(827, 1169)):
    """A sheet of A4 at 100 dpi with a few large characters, for `pdf` or `tiff`."""
    return draw_text(text, size, "L")


def tiff(*pages, **options):
    return encode(pages[0], "TIFF", save_all=True, append_images=pages[1:], **options)


def rewritten(data, change):
    """The PDF after `change` has been given pypdf's writer."""
    writer, buffer = pypdf.PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    change(writer)
    writer.write(buffer)
    return buffer.getvalue()


def encrypted(data, password="secret"):
    """With an empty password, any viewer opens it: only its owner has one."""
    return rewritten(data, lambda writer: writer.encrypt(password, "owner", permissions_flag=0))


def pdf_without_pages():
    buffer = io.BytesIO()
    pypdf.PdfWriter().write(buffer)
    return buffer.getvalue()


def with_content(packed):
    """A page whose drawing commands are these, compressed with zlib."""

    def change(writer):
        stream = StreamObject()
        stream[NameObject("/Filter")] = NameObject("/FlateDecode")
        stream.set_data(packed)
        writer.pages[0][NameObject("/Contents")] = writer._add_object(stream)

    return rewritten(pdf(None), change)


def unpacking_to_gigabytes():
    packer, block = zlib.compressobj(), b"0 0 1 1 re f\n" * 2**20
    first, repeated = (packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return with_content(first + repeated * 200)
