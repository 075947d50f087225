"""The text of a PDF's page."""

import ctypes
import math
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing

import pypdfium2 as pdfium
import pypdfium2.raw as raw

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")
_GARBLED = 0.1  # the share of control characters from which a text is glyph numbers, of a font with no Unicode map
_SAMPLES = 32  # characters, whose angles tell which way a page's text runs


def text_of(page: pdfium.PdfPage) -> str:
    stored = page.get_rotation()
    with closing(_upright_layer(page)) as layer:
        units = "".join(_characters(layer, page.get_bbox()))
    page.set_rotation(stored)
    text = units.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")  # joins surrogate pairs
    # PDFium joins a word that is broken at a hyphen, and leaves this mark. The hyphen may belong to the word.
    text = re.sub(r"\r\n?", "\n", re.sub(r"(?<=[^\W\d])[\x02\ufffe]", "-\n", text))
    clean, controls = _CONTROLS.subn("\ufffd", text)
    return "" if controls > _GARBLED * len(text) else clean.strip()


def _upright_layer(page: pdfium.PdfPage) -> pdfium.PdfTextPage:
    """Turns the page if need be. PDFium sorts what is level from left to right, which would reverse sideways lines."""
    layer = page.get_textpage()
    sample = range(0, count := layer.count_chars(), count // _SAMPLES + 1)
    angles = [raw.FPDFText_GetCharAngle(layer, one) for one in sample if not raw.FPDFText_IsGenerated(layer, one)]
    upright = statistics.mode([-90 * round(float(angle) / (math.pi / 2)) % 360 for angle in angles] or [0])
    if upright == page.get_rotation():
        return layer
    layer.close()
    page.set_rotation(upright)
    return page.get_textpage()


def _characters(layer: pdfium.PdfTextPage, edges: tuple[float, float, float, float]) -> Iterator[str]:
    """Those within the edges. `get_text_bounded` would also drop line breaks that PDFium places outside them."""
    left, bottom, right, top = edges
    handle, x, y, is_inside = layer.raw, ctypes.c_double(), ctypes.c_double(), False
    for index in range(layer.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, index)
        if code not in (0x20, 0x0D, 0x0A):  # white space goes with the character before it
            raw.FPDFText_GetCharOrigin(handle, index, x, y)
            is_inside = left - 1 <= x.value <= right + 1 and bottom - 1 <= y.value <= top + 1
        if 0 < code <= sys.maxunicode and (is_inside or code == 0x0A):
            yield chr(code)
