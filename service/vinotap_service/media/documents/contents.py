"""What reading a document finds."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

from PIL import Image

from vinotap_service.chat.messages import Detail
from vinotap_service.errors import Reason, RequestError, over_limit
from vinotap_service.resources import MIB

_LONGEST_SIDE = 16_384  # pixels

# "picture" has something to see but no text, as a scan does. "captioned" is a picture with a few words on it.
PageKind = Literal["text", "blank", "picture", "captioned"]


@dataclass(frozen=True, slots=True)
class PageContents:
    number: int  # from 1
    kind: PageKind
    text: str = ""
    index: int = 0  # what the file knows it by
    size: tuple[int, int] | None = None  # in pixels, if it can be rendered
    is_illustrated: bool = False  # whether its pictures may well say more than its text


@dataclass(frozen=True, slots=True)
class Contents:
    pages: list[PageContents]  # the chosen ones
    count: int = 1  # of all pages
    attachments: int = 0  # files inside a PDF, which are not read

    @property
    def text_bytes(self) -> int:
        return sum(len(page.text.encode()) for page in self.pages)


@dataclass(slots=True)
class Allowance:
    """What the documents of one request may hold together, and what they have used of that."""

    max_pages: float = math.inf
    max_text_mb: float = math.inf
    pages: int = 0
    text_bytes: int = 0

    def require(self, pages: int, text_bytes: int, field: str) -> None:
        if self.pages + pages > self.max_pages:
            what = f"{pages} pages to read" + f" after {self.pages} of other files" * bool(self.pages)
            error = over_limit(field, what, self.max_pages, "--max-pages")
            raise RequestError(error.reason, f"{error} Choose fewer with `pages`.", field)
        if self.text_bytes + text_bytes > self.max_text_mb * MIB:
            message = f"With {field}, the documents have more than {self.max_text_mb} MiB of text (--max-text-mb)."
            raise RequestError(Reason.LIMIT_EXCEEDED, message, field)

    def spend(self, contents: Contents, field: str) -> None:
        self.require(len(contents.pages), size := contents.text_bytes, field)
        self.pages += len(contents.pages)
        self.text_bytes += size


class PagedFile(Protocol):
    count: int
    attachments: int

    def read(self, number: int, detail: Detail) -> PageContents: ...

    def render(self, index: int, size: tuple[int, int]) -> Image.Image: ...


def scaled(width: float, height: float, pixels: float) -> tuple[int, int]:
    """A size of the same shape, with about this many pixels."""
    scale = min(math.sqrt(pixels / (width * height)), _LONGEST_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def unreadable(field: str, problem: str) -> RequestError:
    return RequestError(Reason.INVALID_DOCUMENT, f"{field} {problem}.", field)
