"""Reads documents in a helper process, since neither PDFium nor an image decoder can be interrupted."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vinotap_service.chat.messages import Document, Page, Picture
from vinotap_service.errors import Reason, RequestError, StartupError
from vinotap_service.media.decoding import open_picture
from vinotap_service.media.documents.contents import Allowance, Contents, PageContents, PagedFile, unreadable
from vinotap_service.media.documents.kinds import is_pdf, is_tiff
from vinotap_service.media.documents.selection import choose
from vinotap_service.media.documents.tiff import TiffFile
from vinotap_service.textfiles import decode

_OFFICE_FILES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class DocumentReader:
    def __init__(self, max_megapixels: float, owns_process: bool) -> None:
        self._max_megapixels = max_megapixels
        if owns_process:  # once for all the helpers that are forked with it
            importlib.import_module("vinotap_service.media.documents.pdf")

    def read(self, file: Document | Picture, allowance: Allowance) -> Contents:
        if not (is_pdf(file.data) or is_tiff(file.data)):
            choose(file.pages, 1, file.field)
            return self._read_single(file, allowance)
        with self._open(file.data, file.field) as paged:
            numbers, pages, size = choose(file.pages, paged.count, file.field), [], 0
            allowance.require(len(numbers), 0, file.field)
            for number in numbers:
                pages.append(paged.read(number, file.detail))
                allowance.require(len(numbers), size := size + len(pages[-1].text.encode()), file.field)
            return Contents(pages, paged.count, paged.attachments)

    def render(self, data: bytes, pages: list[Page], field: str) -> list[bytes]:
        """As BMP files, which take no time to write and read."""
        files = [io.BytesIO() for _ in pages]
        with self._open(data, field) as paged:
            for page, file in zip(pages, files, strict=True):
                paged.render(page.index, page.size).save(file, "BMP")
        return [file.getvalue() for file in files]

    def _read_single(self, file: Document | Picture, allowance: Allowance) -> Contents:
        is_document, text = isinstance(file, Document), ""
        with suppress(StartupError):
            if is_document and "\0" not in (text := decode(file.data, file.field)):
                if not text.strip():
                    raise unreadable(file.field, "is an empty file")
                allowance.require(1, len(text.encode()), file.field)
                return Contents([PageContents(1, "text", text.strip("\n"))])
        try:
            open_picture(file.data, file.field, self._max_megapixels)
        except RequestError as error:
            if not is_document or error.reason is not Reason.INVALID_IMAGE:
                raise
            if file.data.startswith(_OFFICE_FILES):
                raise unreadable(file.field, "is an office document or an archive; save it as a PDF or text") from None
            problem = "is not a PDF, a whole picture, or a text file in UTF-8"
            raise unreadable(file.field, f"{problem}: it has NUL bytes" if text else problem) from None
        return Contents([PageContents(1, "picture")])

    @contextmanager
    def _open(self, data: bytes, field: str) -> Iterator[PagedFile]:
        if is_tiff(data):
            yield TiffFile(data, field, self._max_megapixels)
            return
        from vinotap_service.media.documents.pdf import open_pdf  # only a helper loads PDFium

        with open_pdf(data, field, self._max_megapixels) as pdf:
            yield pdf
