"""A loaded embedding model or cross-encoder, as its tasks see it."""

import asyncio
from contextlib import aclosing

import numpy as np

from vinotap_service.engine.encoding import EncodeJob, Text
from vinotap_service.engine.job import BULK
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import Reason, RequestError
from vinotap_service.models.encoders.modules import read_modules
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
        self.tokenizer = EncoderTokenizer(spec.definition, self.modules.lower_case, self.modules.prompts, unknown)

    async def tokenize(self, texts: list[str], limit: int) -> list[list[int]]:
        """A text that is past `limit` gets one token more than that."""
        tokens: list[list[int]] = []
        for start in range(0, len(texts), _SLICE):
            tokens += await asyncio.to_thread(self.tokenizer.encode, texts[start : start + _SLICE], limit)
        return tokens

    async def encode(self, texts: list[Text], meter: Meter) -> Floats:
        """A row for each text."""
        tokens = sum(map(len, texts))
        priority = BULK if tokens > _BULK_TOKENS else 0
        job = EncodeJob(texts, priority=priority, request_id=meter.request_id)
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
