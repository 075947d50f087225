import json

import numpy as np
import pytest

from tests.support.tokenizers import byte_level, sentencepiece
from vinotap_service.chat.grammar import GrammarCompiler, OutputFormat
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guidance, Guide

ENDS = frozenset({1, 2})


@pytest.mark.parametrize("fast_forward", [False, True])
@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_random_logits_give_the_format_with_either_kind_of_tokenizer(make, fast_forward):
    backend, rng = make(), np.random.default_rng(0)
    vocabulary = Vocabulary(backend, backend.get_vocab_size() + 5)
    compiler = GrammarCompiler(Tokenizer(backend), vocabulary.token_bytes, ENDS, 64)
    schema = {"properties": {"ab": {"const": "<s> ab <|im_end|> 🐢"}, "n": {"enum": [1, 2]}}, "required": ["ab", "n"]}
    grammar = compiler.compile(
        OutputFormat("json_schema", json.dumps(schema | {"type": "object", "additionalProperties": False})), None
    )
    for _ in range(10):
        guide, tokens = Guide(Guidance(grammar), ENDS), []
        while not ENDS & set(tokens[-1:]):
            token = guide.forced() if fast_forward else None
            logits = rng.normal(size=len(vocabulary)).astype(np.float32)
            tokens.append(int(guide.mask(logits).argmax()) if token is None else token)
            guide.accept(tokens[-1])
        assert not vocabulary.controls & set(tokens[:-1])
        assert json.loads(b"".join(vocabulary[token] for token in tokens[:-1]))["ab"] == "<s> ab <|im_end|> 🐢"
