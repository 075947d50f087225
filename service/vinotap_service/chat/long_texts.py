"""Tokenizes a short text on a thread, and a long one in a helper, since tokenizing cannot be interrupted."""

from collections.abc import Callable
from functools import partial

import tokenizers

from vinotap_service.chat.escaping import Escaper
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.processes.helpers import JOB_BYTES, HelperPool, Remote
from vinotap_service.processes.threads import on_thread
from vinotap_service.resources import MIB

Encode = Callable[[Tokenizer, str, int], list[int]]

LONG_TEXT = 32_768  # characters, which take some 20 ms
_BYTES_PER_BYTE = 384  # that the tokenizers library may take


def tokenizing_bytes(max_text_mb: int) -> int:
    return max(JOB_BYTES, _BYTES_PER_BYTE * max_text_mb * MIB)


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, definition: str, pool: HelperPool | None, max_text_mb: int) -> None:
        self._tokenizer = tokenizer
        self._remote = Remote(pool, partial(_twin, definition, tokenizer.escaper), tokenizing_bytes(max_text_mb))

    async def encode(self, text: str, limit: int, how: Encode = Tokenizer.encode) -> list[int]:
        """Raises TooManyTokensError past `limit` tokens."""
        if len(text) <= LONG_TEXT:
            return await on_thread(how, self._tokenizer, text, limit)
        if isinstance(tokens := await self._remote.call(_tokens_or_amount, how, text, limit), list):
            return tokens
        raise TooManyTokensError(int(tokens.split()[-1]), exact=tokens.isdigit())

    def close(self) -> None:
        self._remote.close()


def with_start(tokenizer: Tokenizer, text: str, limit: int) -> list[int]:
    return tokenizer.encode(text, limit, add_start=True)


def escaped(tokenizer: Tokenizer, text: str, limit: int) -> list[int]:
    return tokenizer.encode(tokenizer.escape(text), limit)


def _twin(definition: str, escaper: Escaper) -> Tokenizer:
    """It must know the secret marker with which the template escaped the caller's text."""
    twin = Tokenizer(tokenizers.Tokenizer.from_str(definition))
    twin.escaper, twin.escape, twin.unescape = escaper, escaper.escape, escaper.unescape
    return twin


def _tokens_or_amount(tokenizer: Tokenizer, how: Encode, text: str, limit: int) -> list[int] | str:
    try:
        return how(tokenizer, text, limit)
    except TooManyTokensError as error:  # only a RequestError crosses from a helper
        return error.amount
