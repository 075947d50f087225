"""Has a helper read documents and render their pages, and remembers what was read by content."""

import hashlib
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from vinotap_service.chat.messages import Document, Picture
from vinotap_service.config.schema import Limits
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.documents.contents import Allowance, Contents, unreadable
from vinotap_service.media.documents.kinds import is_pdf
from vinotap_service.media.documents.reader import DocumentReader
from vinotap_service.media.tiling import decoding_bytes
from vinotap_service.processes.helpers import JOB_BYTES, HelperPool, OutOfMemoryError, Remote
from vinotap_service.processes.threads import on_thread
from vinotap_service.resources import MIB

Result = TypeVar("Result")

_CACHE_BYTES, _PAGE_BYTES = 16 * MIB, 512
_BATCH_PIXELS = 8e6  # of pages that are rendered in one call, which has to carry the whole file


class DocumentProcessor:
    def __init__(self, pool: HelperPool | None, limits: Limits) -> None:
        megapixels = limits.max_image_megapixels
        build = partial(DocumentReader, megapixels, pool is not None)
        self._reader = Remote(pool, build, decoding_bytes(megapixels))
        # A small PDF can unpack to any size, and an honest one needs less than a picture does.
        self._pdf_reader = Remote(pool, build, max(JOB_BYTES, decoding_bytes(megapixels) // 3))
        self._cache: LRUCache[object, Contents] = LRUCache(_CACHE_BYTES, _size_of)

    def close(self) -> None:
        self._reader.close()
        self._pdf_reader.close()

    async def read(self, file: Document | Picture, allowance: Allowance, tenant: str) -> tuple[bytes, Contents]:
        """The file's digest and its contents, which are taken from the allowance."""
        digest = await on_thread(lambda: hashlib.sha256(file.data).digest())
        if not (contents := self._cache.get(key := (digest, type(file), file.pages, file.detail, tenant))):
            contents = await self._call(DocumentReader.read, file, file, allowance)
            if _size_of(contents) <= self._cache.maxsize:
                self._cache[key] = contents
        allowance.spend(contents, file.field)
        return digest, contents

    async def render(self, pictures: list[Picture]) -> AsyncGenerator[Picture, None]:
        """Gives each picture as an image file. Only a few rendered pages exist at a time."""
        for batch in _batches(pictures):
            if not (pages := [one.page for one in batch if one.page]):
                yield batch[0]
                continue
            files = await self._call(DocumentReader.render, batch[0], batch[0].data, pages, batch[0].field)
            for picture in batch:
                yield replace(picture, source=files.pop(0), page=None)

    async def _call(self, method: Callable[..., Result], file: Document | Picture, *arguments: object) -> Result:
        """The pool's own errors, of time and of a helper's death, get the name of the file."""
        field, reader = file.field, self._pdf_reader if is_pdf(file.data) else self._reader
        try:
            return await reader.call(method, *arguments)
        except RequestError as error:
            if error.field or error.reason is Reason.OVERLOADED:
                raise
            if error.reason is Reason.INTERNAL or isinstance(error, OutOfMemoryError):
                raise unreadable(field, f"is damaged, or takes too much memory. {str(error).rstrip('.')}") from None
            raise RequestError(error.reason, f"{field}: {error}", field) from None


def _batches(pictures: list[Picture]) -> Iterator[list[Picture]]:
    """Runs of pages of one file, and each other picture alone."""
    batch: list[Picture] = []
    pixels = 0
    for picture in pictures:
        area = picture.page.size[0] * picture.page.size[1] if picture.page else 0
        if batch and not (area and pixels and picture.source is batch[0].source and pixels + area <= _BATCH_PIXELS):
            yield batch
            batch, pixels = [], 0
        batch.append(picture)
        pixels += area
    if batch:
        yield batch


def _size_of(contents: Contents) -> int:
    return contents.text_bytes + _PAGE_BYTES * len(contents.pages)
