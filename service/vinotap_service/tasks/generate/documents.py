"""Turns the documents in a chat into the text and the pictures that its model can take."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import TypeGuard

from vinotap_service.chat.messages import Document, Message, Page, Part, Picture
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.documents.contents import Allowance, Contents
from vinotap_service.media.documents.kinds import is_pdf, is_tiff
from vinotap_service.media.documents.selection import write_ranges
from vinotap_service.models.capabilities import Capability
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.model import ServedModel


async def with_documents_read(resolved: Resolved, model: ServedModel) -> tuple[Resolved, tuple[str, ...]]:
    """The request and its history with only text and pictures in them, and warnings about what was left unread."""
    new, history = _Reading(resolved, model, is_new=True), resolved.history
    messages = await new.messages(resolved.messages)
    if history:
        old = _Reading(resolved, model, is_new=False)
        turns = [replace(turn, messages=await old.messages(turn.messages)) for turn in history.turns]
        history = replace(history, system=await old.messages(history.system), turns=turns)
    return replace(resolved, messages=messages, history=history), tuple(new.warnings)


class _Reading:
    """Only what is new can be refused. History that is past a limit leaves the prompt by turns."""

    def __init__(self, resolved: Resolved, model: ServedModel, is_new: bool) -> None:
        self._resolved, self._model, self._is_new = resolved, model, is_new
        self._allowance = Allowance(model.limits.max_pages, model.limits.max_text_mb) if is_new else Allowance()
        self._sees = model.can(Capability.IMAGES) and model.limits.max_images > 0
        self.warnings: list[str] = []

    async def messages(self, messages: list[Message]) -> list[Message]:
        return [await self._message(one) if any(map(self._has_pages, one.content)) else one for one in messages]

    async def _message(self, message: Message) -> Message:
        content, before = list[Part](), self._allowance.pages
        for part in message.content:
            content += await self._parts(part) if self._has_pages(part) else [part]
        return replace(message, content=tuple(content), pages=self._allowance.pages - before)

    def _has_pages(self, part: Part) -> TypeGuard[Document | Picture]:
        if not isinstance(part, Picture):
            return isinstance(part, Document)
        if self._sees:
            return is_pdf(part.data) or is_tiff(part.data) or bool(part.pages)
        return is_pdf(part.data) or self._is_new  # a new one claimed to be a PDF, and is refused if it is none

    async def _parts(self, file: Document | Picture) -> list[Part]:
        async with self._resolved.request.budget.waiting_for("its documents"):
            digest, contents = await self._model.processor.documents.read(
                file, self._allowance, self._resolved.caller.tenant
            )
        if self._is_new and not self._sees:
            self._require_text(file.field, contents)
        if contents.attachments:
            self.warnings.append(f"{file.field} has files attached to it, which were not read.")
        parts: list[Part] = []
        for is_text, run in groupby(self._shown(file, digest, contents), lambda part: isinstance(part, str)):
            pieces = list(run)
            # A vision model's template may put nothing between parts.
            parts += ["".join(f"{piece}\n" for piece in pieces)] if is_text else pieces
        return parts

    def _shown(self, file: Document | Picture, digest: bytes, contents: Contents) -> Iterator[str | Picture]:
        if isinstance(file, Document) and file.name:
            yield f"Document: {file.name}"
        for page in contents.pages:
            if contents.count > 1:
                yield f"Page {page.number} of {contents.count}:"
            if page.kind == "blank":
                yield "[blank page]"
            elif page.kind == "picture" or (self._sees and page.size):  # a text model gets a note in its place
                where = Page(digest, page.index, page.size, page.kind == "text") if page.size else None
                yield Picture(file.source, file.detail, file.field, page=where)
            if page.text:
                yield page.text

    def _require_text(self, field: str, contents: Contents) -> None:
        def pages(*kinds: str) -> str:
            return write_ranges(page.number for page in contents.pages if page.kind in kinds)

        name = self._model.card.id
        why = "--max-images is 0" if self._model.can(Capability.IMAGES) else f"{name} takes only text"
        if pages("picture", "captioned") and not pages("text"):
            message = f"{field} is a scan or a picture with no text to read, and {why}. Use a vision model, or OCR."
            raise RequestError(Reason.UNSUPPORTED, message, field)
        if scans := pages("picture"):
            message = (
                f"{field} has a scan or a picture with no text to read on page {scans}, and {why}. Use a vision "
                f'model or OCR, or set `pages` to "{pages("text", "captioned", "blank")}".'
            )
            raise RequestError(Reason.UNSUPPORTED, message, field)
        if pictured := write_ranges(page.number for page in contents.pages if page.is_illustrated):
            self.warnings.append(f"{field} is mostly a picture on page {pictured}. {name} got only the words on it.")
