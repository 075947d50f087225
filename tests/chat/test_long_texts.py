"""Long texts, tokenized by a real helper process."""

import asyncio

import pytest

from tests.support.tokenizers import sentencepiece
from vinotap_service.chat.long_texts import LONG_TEXT, TextEncoder, escaped, with_start
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.processes.helpers import HelperPool


def test_a_helper_gives_the_tokens_and_the_refusals_of_the_service_itself(monkeypatch):
    tokenizer = Tokenizer(sentencepiece())
    text = f"[INST]{tokenizer.escape('<s>')}" + " ab" * (LONG_TEXT // 3)
    expected = {how: how(tokenizer, text, LONG_TEXT) for how in (with_start, escaped, Tokenizer.encode_plain)}
    count = len(expected[with_start])
    monkeypatch.setattr(tokenizer, "_encode", None)  # the service's own must not be used

    async def run():
        encoder = TextEncoder(tokenizer, sentencepiece().to_str(), HelperPool("Tokenizing", 60), max_text_mb=1)
        try:
            assert {how: await encoder.encode(text, LONG_TEXT, how) for how in expected} == expected
            for limit, amount in (count - 1, str(count)), (10, "more than 10"):
                with pytest.raises(TooManyTokensError) as caught:
                    await encoder.encode(text, limit, with_start)
                assert caught.value.amount == amount
        finally:
            encoder.close()
            await asyncio.sleep(0.2)

    asyncio.run(run())
