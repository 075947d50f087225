"""The pages of a PDF."""

import ctypes
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.errors import gist
from vinotap_service.media.decoding import require_megapixels
from vinotap_service.media.documents.contents import PageContents, PageKind, scaled, unreadable
from vinotap_service.media.documents.pdf_text import text_of

# Whatever a page's own size. For A4, that is 136 and 203 dpi.
_PIXELS: dict[Detail, float] = {"low": 1.8e6, "auto": 1.8e6, "high": 4e6}
_GLANCE_PIXELS = 2e5  # enough to see that a page is not blank
_FEW_CHARACTERS = 100  # a scanner's stamp, a page number or a title
_SOME_CHARACTERS = 500  # a library's footer, or a figure's caption
_OBJECT = re.compile(rb"\d\s+\d+\s+obj\b")
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents


class PdfFile:
    def __init__(self, pdf: pdfium.PdfDocument, field: str, max_megapixels: float) -> None:
        self._pdf, self._field, self._max_megapixels = pdf, field, max_megapixels
        self.count: int = len(pdf)
        self.attachments: int = pdf.count_attachments()

    def read(self, number: int, detail: Detail) -> PageContents:
        with closing(self._pdf[number - 1]) as page:
            (width, height), covered = page.get_size(), 0.0
            for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
                require_megapixels(image.get_px_size(), self._field, self._max_megapixels, f" on page {number}")
                covered += _area(image) / (width * height)
            text = "\n".join(filter(None, [printed := text_of(page), *self._notes(page)]))
            kind: PageKind = "captioned" if covered > 0.5 and len(text) < _FEW_CHARACTERS else "text"
            if not text:
                shades = self._draw(page, scaled(width, height, _GLANCE_PIXELS)).convert("L").getcolors(1)
                kind = "blank" if shades and not covered else "picture"
        is_illustrated = covered > 0.25 and len(printed) < _SOME_CHARACTERS
        return PageContents(number, kind, text, number - 1, scaled(width, height, _PIXELS[detail]), is_illustrated)

    def render(self, index: int, size: tuple[int, int]) -> Image.Image:
        with closing(self._pdf[index]) as page:
            return self._draw(page, size)

    def _draw(self, page: pdfium.PdfPage, size: tuple[int, int]) -> Image.Image:
        with closing(pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR)) as bitmap:
            bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
            arguments = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT | raw.FPDF_RENDER_LIMITEDIMAGECACHE
            raw.FPDF_RenderPageBitmap(*arguments)
            if self._pdf.formenv:
                raw.FPDF_FFLDraw(self._pdf.formenv, *arguments)
            image: Image.Image = bitmap.to_pil()
            return image

    def _notes(self, page: pdfium.PdfPage) -> list[str]:
        """Filled form fields, typed notes and comments, which are no part of a page's text."""
        notes = []
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            if not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                notes.append(self._note(annotation))
            raw.FPDFPage_CloseAnnot(annotation)
        return notes

    def _note(self, annotation: Any) -> str:
        kind, form = raw.FPDFAnnot_GetSubtype(annotation), self._pdf.formenv
        if kind in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):  # a popup repeats its comment
            return ""
        if kind != raw.FPDF_ANNOT_WIDGET:
            label, value = "Note", _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif not form:  # tools that merge PDFs often leave the fields of a form, but not the form
            label, value = (_string(raw.FPDFAnnot_GetStringValue, annotation, key) for key in (b"T", b"V"))
        else:
            names = raw.FPDFAnnot_GetFormFieldAlternateName, raw.FPDFAnnot_GetFormFieldName
            label = _string(names[0], form, annotation) or _string(names[1], form, annotation)
            value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
            is_radio = raw.FPDFAnnot_GetFormFieldType(form, annotation) == raw.FPDF_FORMFIELD_RADIOBUTTON
            if is_radio and not raw.FPDFAnnot_IsChecked(form, annotation):  # each button has the group's value
                return ""
        return f"{label or 'Field'}: {value}" if value else ""


@contextmanager
def open_pdf(data: bytes, field: str, max_megapixels: float) -> Iterator[PdfFile]:
    # PDFium repairs what it can of a cut-off file, and would show the lost pages as blank ones.
    if (end := data.rfind(b"%%EOF")) < 0 or _OBJECT.search(data, end):
        raise unreadable(field, "is a PDF that is cut off; send the whole file")
    with _LOCK:
        if not (handle := raw.FPDF_LoadMemDocument64(data, len(data), None)):
            if raw.FPDF_GetLastError() in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise unreadable(field, "is an encrypted PDF; send a copy that opens without a password")
            raise unreadable(field, "is a damaged PDF")
        try:
            with pdfium.PdfDocument(handle) as pdf:
                if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                    raise unreadable(field, "is a dynamic XFA form, whose pages are placeholders; print it to a PDF")
                if not len(pdf):
                    raise unreadable(field, "is a PDF with no pages")
                pdf.init_forms()
                yield PdfFile(pdf, field, max_megapixels)
        except pdfium.PdfiumError as error:
            raise unreadable(field, f"is a damaged PDF: {gist(error)}") from None


def _area(image: pdfium.PdfObject) -> float:
    """In square points of the page. The image is a unit square, which each form around it scales again."""
    matrix = image.get_matrix()
    area: float = abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return area * _area(image.container) if image.container else area


def _string(function: Callable[..., int], *arguments: object) -> str:
    """Calls a function of PDFium that fills a buffer with UTF-16."""
    buffer = ctypes.create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return "\n".join(buffer.raw[:-2].decode("utf-16-le", "replace").splitlines()).strip()
