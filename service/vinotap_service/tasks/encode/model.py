"""A loaded embedding model or cross-encoder, as its tasks see it."""

from contextlib import aclosing
from functools import partial

import numpy as np

from vinotap_service.chat.long_texts import LONG_TEXT, tokenizing_bytes
from vinotap_service.engine.encoding import EncodeJob, Text
from vinotap_service.engine.job import BULK
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import Reason, RequestError
from vinotap_service.models.encoders.modules import read_modules
from vinotap_service.processes.helpers import Remote
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.encode.tokenizer import EncoderTokenizer
from vinotap_service.tasks.following import follow
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import ModelParts, TaskModel

_SLICE = 64  # texts that are tokenized at once; a cancellation waits for no more
_BULK_TOKENS = 4096


class EncoderModel(TaskModel):
    def __init__(self, parts: ModelParts) -> None:
        super().__init__(parts)
        self.modules, spec = read_modules(parts.files.folder, parts.settings.options), parts.files.tokenizer
        unknown = spec.special_tokens.get("unk_token")
        build = partial(EncoderTokenizer, spec.definition, self.modules.lower_case, self.modules.prompts, unknown)
        self.tokenizer = build()
        self._remote = Remote(parts.helpers.texts, build, tokenizing_bytes(parts.limits.max_text_mb))

    def close(self) -> None:
        self._remote.close()

    async def tokenize(self, texts: list[str], limit: int) -> list[list[int]]:
        """A text that is past `limit` gets one token more than that."""
        tokens: list[list[int]] = []
        for start in range(0, len(texts), _SLICE):
            some = texts[start : start + _SLICE]
            if sum(map(len, some)) > 4 * LONG_TEXT:  # a thread cannot be stopped, but has all cores for a batch
                tokens += await self._remote.call(EncoderTokenizer.encode, some, limit)
            else:
                tokens += await on_thread(self.tokenizer.encode, some, limit)
        return tokens

    async def encode(self, texts: list[Text], meter: Meter) -> Floats:
        """A row for each text."""
        tokens = sum(map(len, texts))
        priority = BULK if tokens > _BULK_TOKENS else 0
        job = EncodeJob(texts, priority=priority, request_id=meter.request_id, tenant=meter.tenant)
        results = np.empty((len(texts), self.card.dimensions or 1), np.float32)
        async with aclosing(follow(job, self, meter, tokens)) as outputs:
            async for indexes, rows in outputs:
                results[indexes] = rows
        return results

    def too_long(self, field: str, what: str = "") -> RequestError:
        # LangChain and LiteLLM recognise an overflow by these first words.
        message = (
            f"This model's maximum context length is {self.card.context_length} tokens, and {field}{what} has more. "
            "Shorten it, or ask for truncation."
        )
        return RequestError(Reason.CONTEXT_LENGTH_EXCEEDED, message, field)
