"""Builds the engine's prompts from chats and from raw text."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.engine.job import Prompt, Tile
from vinotap_service.errors import Reason, RequestError, invalid, over_limit
from vinotap_service.limits import Limits
from vinotap_service.media.fetching import Fetcher
from vinotap_service.media.tiling import CutPicture, PictureCutter

Result = TypeVar("Result")


class PromptBuilder:
    """Does its work on other threads. Past `max_length` tokens, it raises TooManyTokensError."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        cutter: PictureCutter | None,
        fetcher: Fetcher,
        limits: Limits,
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._cutter = cutter
        self._fetcher = fetcher
        self._limits = limits
        # Few threads bound the memory of decoded pictures, and a pool apart keeps text from queueing behind them.
        self._picture_threads = ThreadPoolExecutor(2, "pictures")

    async def from_text(self, text: str, max_length: int) -> Prompt:
        return Prompt(await asyncio.to_thread(self._tokenizer.encode, text, max_length, add_start=True))

    async def plain_tokens(self, text: str, max_length: int) -> list[int]:
        return await asyncio.to_thread(lambda: self._tokenizer.encode(self._tokenizer.escape(text), max_length))

    async def from_chat(self, chat: Chat, max_length: int) -> Prompt:
        if self._template is None:
            message = "This model has no chat template. Send a raw prompt, or use /v1/completions."
            raise RequestError(Reason.UNSUPPORTED, message, "messages")
        pictures = await self._cut(chat.pictures, max_length, chat.tenant)
        return await asyncio.to_thread(self._assemble, self._template, chat, pictures, max_length)

    async def with_files(self, messages: list[Message]) -> list[Message]:
        """The messages, with each picture's bytes in the place of its URL."""
        pictures = Chat(messages).pictures
        self._require_usable(pictures)
        files = iter(await self._fetcher.fetch(pictures))

        def fetched(part: str | Picture) -> str | Picture:
            return part if isinstance(part, str) else replace(part, source=next(files))

        return [replace(message, content=tuple(map(fetched, message.content))) for message in messages]

    def _require_usable(self, pictures: list[Picture]) -> None:
        if pictures and self._cutter is None:
            field = pictures[0].field
            raise RequestError(Reason.UNSUPPORTED, f"{field} is a picture, but this model takes only text.", field)
        if len(pictures) > self._limits.max_images:
            raise over_limit("messages", f"{len(pictures)} pictures", self._limits.max_images, "--max-images")

    async def _cut(self, pictures: list[Picture], max_length: int, tenant: str) -> list[CutPicture]:
        self._require_usable(pictures)
        if not (pictures and (cutter := self._cutter)):
            return []
        files = list(zip(pictures, await self._fetcher.fetch(pictures), strict=True))
        # The headers alone can refuse a request, before any picture is decoded.
        tokens = await asyncio.to_thread(lambda: sum(cutter.count_tokens(*file) for file in files))
        if tokens > max_length:
            raise TooManyTokensError(tokens, exact=False)
        return [await self._on_picture_thread(cutter.cut, *file, tenant) for file in files]

    async def _on_picture_thread(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._picture_threads, work, *arguments)

    def _assemble(self, template: ChatTemplate, chat: Chat, pictures: list[CutPicture], max_length: int) -> Prompt:
        text = template.render(chat)
        if not pictures or self._cutter is None:
            return Prompt(self._tokenizer.encode(text, max_length))
        first, *rest = text.split(self._cutter.tiler.marker)
        if len(rest) != len(pictures):
            raise invalid("messages", f"has {len(pictures)} pictures, but the model's chat template shows {len(rest)}")
        text = first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))
        tokens = self._tokenizer.encode(text, max_length)
        tiles = [tile for picture in pictures for tile in picture.tiles]
        return Prompt(tokens, _place(tiles, tokens, self._cutter.tiler.placeholder))


def _place(tiles: list[Tile], tokens: list[int], placeholder: int) -> tuple[tuple[int, Tile], ...]:
    placed, position = [], 0
    for tile in tiles:
        position = tokens.index(placeholder, position)
        placed.append((position, tile))
        position += tile.length
    return tuple(placed)
