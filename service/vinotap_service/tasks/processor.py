"""Turns text, chats and output formats into what one model's engine takes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tokenizers
from cachetools import LRUCache

from vinotap_service.chat.grammar import CallRule, GrammarCompiler, OutputFormat, compile_seconds
from vinotap_service.chat.infill import find_infill
from vinotap_service.chat.long_texts import TextEncoder, escaped, with_start
from vinotap_service.chat.messages import Chat, Picture
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.config.schema import Limits, ModelSettings
from vinotap_service.engine.job import Prompt, Tile
from vinotap_service.errors import invalid
from vinotap_service.media.documents.processor import DocumentProcessor
from vinotap_service.media.images import Expand, ImageProcessor
from vinotap_service.media.tiling import CutPicture, PictureCutter, decoding_bytes
from vinotap_service.models.capabilities import Capability, ModelFacts
from vinotap_service.models.families import new_tiler
from vinotap_service.models.runtime.fallback.tiler import WholeImageTiler
from vinotap_service.models.store.files import ModelFiles
from vinotap_service.processes.helpers import Helpers, Remote
from vinotap_service.resources import MIB

_CHECKED_GRAMMAR_BYTES = 8 * MIB
_ZOOM_SHARE = 0.75  # of the context: zooming in on small print leaves the rest for the reply


class Processor:
    """Slow work goes to the helpers. Past `max_length` tokens, it raises TooManyTokensError."""

    def __init__(
        self,
        files: ModelFiles,
        facts: ModelFacts,
        settings: ModelSettings,
        limits: Limits,
        helpers: Helpers,
        expand: Expand | None,
    ) -> None:
        spec, depth = files.tokenizer, limits.max_json_depth
        backend = tokenizers.Tokenizer.from_str(spec.definition)
        self.vocabulary = Vocabulary(backend, facts.vocabulary_size)
        self.tokenizer = Tokenizer(backend)  # after Vocabulary, since it adds tokens
        self._texts = TextEncoder(self.tokenizer, spec.definition, helpers.texts, limits.max_text_mb)
        self.infill = find_infill(backend.token_to_id)
        self.template, handover, self._images, self._renderer = None, None, None, None
        if spec.chat_template:
            sees = facts.image_tokens is not None
            self.template = ChatTemplate(
                spec.chat_template, spec.special_tokens, self.tokenizer, sees, depth, facts.parameters
            )
            self._renderer = Remote(helpers.templates, self.template.compiled)
            handover = self.template.calls.handover and backend.token_to_id(self.template.calls.handover)
        self.end_tokens = frozenset([*spec.end_tokens, *([handover] if handover else [])])
        self.documents = DocumentProcessor(helpers.documents, limits)
        if image := facts.image_tokens:
            image = replace(image, marker=image.marker or backend.id_to_token(image.placeholder))
            tiler: Callable[[], Any] = partial(new_tiler, files.folder)
            if Capability.LOW_DETAIL not in facts.capabilities:
                tiler = partial(WholeImageTiler, image.marker, image.placeholder)
            megapixels = limits.max_image_megapixels
            cutter = Remote(helpers.images, partial(PictureCutter, tiler, megapixels), decoding_bytes(megapixels))
            self._images = ImageProcessor(cutter, self.documents, settings.serving.image_cache_mb * MIB // 2, expand)
        self._image_tokens, self._context = image, facts.context_length
        token_bytes = self.vocabulary.token_bytes
        self.grammars = Remote(
            helpers.grammars,
            partial(GrammarCompiler.from_definition, spec.definition, token_bytes, self.end_tokens, depth),
        )
        self._compile_seconds = compile_seconds(limits.prepare_timeout)
        self._checked: LRUCache[object, str] = LRUCache(_CHECKED_GRAMMAR_BYTES, lambda text: len(text) + 4096)
        self._longest_token = max(map(len, token_bytes))

    async def warm_up(self) -> None:
        """Spares the first chat and the first image the start of a helper."""
        await asyncio.gather(*(remote.call(bool) for remote in self._remotes() if remote is not self.grammars))

    def close(self) -> None:
        for remote in self._remotes():
            remote.close()
        self.documents.close()
        self._texts.close()

    async def raw_prompt(self, content: str | list[int], max_length: int) -> Prompt:
        """Text may hold control tokens."""
        if isinstance(content, str):
            return Prompt(await self._texts.encode(content, max_length, with_start))
        if len(content) > max_length:
            raise TooManyTokensError(len(content), exact=True)
        return Prompt(content)

    async def infill_prompt(self, prefix: str | list[int], suffix: str, max_length: int) -> Prompt:
        assert self.infill, "a model without the tokens lacks Capability.INFILL"
        encode = partial(self._texts.encode, limit=max_length, how=Tokenizer.encode_plain)
        tokens = self.tokenizer.encode("", 1, add_start=True)
        tokens += self.infill.tokens(await encode(prefix) if isinstance(prefix, str) else prefix, await encode(suffix))
        if len(tokens) > max_length:
            raise TooManyTokensError(len(tokens), exact=True)
        return Prompt(tokens)

    def end_tokens_of(self, is_infill: bool) -> frozenset[int]:
        return self.end_tokens | self.infill.end_tokens if is_infill and self.infill else self.end_tokens

    async def plain_tokens(self, text: str, max_length: int) -> list[int]:
        return await self._texts.encode(text, max_length, escaped)

    async def chat_prompts(
        self, chat: Chat, max_length: int, also_cheaper: bool = False, zoom: bool = True, reply_tokens: int = 0
    ) -> list[Prompt]:
        """The prompt and, if asked for, cheaper ones: without the zoom on small print, and then with low detail.

        Only images of automatic detail differ between them. A zoom leaves room for `reply_tokens`.
        """
        assert self._renderer, "a model with no template lacks Capability.CHAT"
        # Rendering a huge chat takes seconds, and no token is longer than the longest.
        asked = (part for one in chat.messages if one.role == "user" for part in one.content)
        if sum(len(part.strip()) for part in asked if isinstance(part, str)) > max_length * self._longest_token:
            raise TooManyTokensError(max_length, exact=False)
        lowered = [replace(one, detail="low") if one.detail == "auto" else one for one in chat.pictures]
        variants = [chat.pictures, lowered] if also_cheaper and lowered != chat.pictures else [chat.pictures]
        # A template needs to know only where the images stand.
        bare = chat
        if lowered:
            bare = replace(chat, messages=[message.map_images(lambda _: Picture(b"")) for message in chat.messages])
        text = await self._renderer.call(ChatTemplate.render, bare)
        taken = 0
        if self._image_tokens and any(one.page for one in chat.pictures):  # render no page of a chat that is too long
            words = text.replace(self._image_tokens.marker, "")
            taken = len(await self._texts.encode(words, max_length))
        cuts = [await self._images.cut(one, max_length, chat.tenant, taken) if self._images else [] for one in variants]
        prompts = [await self._assemble(text, cut, max_length) for cut in cuts]
        spare = min(max_length, int(_ZOOM_SHARE * self._context), self._context - reply_tokens) - len(prompts[0].tokens)
        if zoom and (zoomed := await self._zoom_in(chat, cuts[0], spare)):
            prompts.insert(0, await self._assemble(text, zoomed, max_length))
        return prompts if also_cheaper else prompts[:1]

    async def grammar(self, output: OutputFormat | None, calls: CallRule | None) -> str:
        """A grammar that is known to compile. The first time, a helper finds that out."""
        if (text := self._checked.get((output, calls))) is None:
            text = await self.grammars.call(GrammarCompiler.write, output, calls, self._compile_seconds)
            if self._checked.getsizeof(text) <= self._checked.maxsize:
                self._checked[output, calls] = text
        return text

    async def _zoom_in(self, chat: Chat, cuts: list[CutPicture], spare: int) -> list[CutPicture] | None:
        """Spends up to `spare` tokens on images with small print, the latest first. None if no image gets any."""
        zoomed, pictures = dict[int, CutPicture](), chat.pictures
        for index, cut in reversed(list(enumerate(cuts))):
            if (page := pictures[index].page) and page.has_text:
                continue
            if cut.zoom and self._images and (extra := self._length(cut.zoom.text) - self._length(cut.text)) <= spare:
                zoomed[index] = await self._images.cut_zoomed(pictures[index], cut.zoom, chat.tenant)
                spare -= extra
        return [zoomed.get(index, cut) for index, cut in enumerate(cuts)] if zoomed else None

    def _length(self, text: str) -> int:
        return len(self.tokenizer.encode_continuation(text))

    async def _assemble(self, text: str, images: list[CutPicture], max_length: int) -> Prompt:
        if not (images and self._image_tokens):
            return Prompt(await self._texts.encode(text, max_length))
        first, *rest = text.split(self._image_tokens.marker)
        if len(rest) != len(images):
            raise invalid("messages", f"has {len(images)} pictures, but the model's chat template shows {len(rest)}")
        text = first + "".join(image.text + after for image, after in zip(images, rest, strict=True))
        tokens = await self._texts.encode(text, max_length)
        tiles = [tile for image in images for tile in image.tiles]
        return Prompt(tokens, _place(tiles, tokens, self._image_tokens.placeholder))

    def _remotes(self) -> list[Remote[Any]]:
        return [one for one in (self._renderer, self._images and self._images.cutter, self.grammars) if one]


def _place(tiles: list[Tile], tokens: list[int], placeholder: int) -> tuple[tuple[int, Tile], ...]:
    placed, position = [], 0
    for tile in tiles:
        position = tokens.index(placeholder, position)
        placed.append((position, tile))
        position += tile.length
    return tuple(placed)
