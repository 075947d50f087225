import json
from types import SimpleNamespace

import numpy as np

from tests.support.tokenizers import sentencepiece
from vinotap_service.chat.grammar import GrammarCompiler, OutputFormat
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine import guide, unique_items
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.unique_items import UniqueItems


def test_slow_searches_for_unique_items_give_up_and_do_not_fail_the_reply(monkeypatch):
    pieces = Vocabulary(backend := sentencepiece(), backend.get_vocab_size()).token_bytes
    compiler = GrammarCompiler.from_definition(backend.to_str(), pieces, frozenset({1}), 64)
    items = ["a" * 30 + "b", "a" * 30 + "c"]
    schema = {"type": "array", "items": {"type": "string", "pattern": "^a{30}[b-z]$"}, "uniqueItems": True}
    grammar = compiler.write(OutputFormat("json_schema", json.dumps(schema)), None)
    clock = SimpleNamespace(now=0)

    def step_of_search():
        clock.now += 0.005
        return clock.now

    monkeypatch.setattr(guide, "time", SimpleNamespace(thread_time=lambda: clock.now))
    monkeypatch.setattr(unique_items, "time", SimpleNamespace(thread_time=step_of_search))
    follower = Guide(compiler.matcher(grammar), None, pieces, frozenset({1}), UniqueItems.noted_in(grammar, pieces))
    for byte in json.dumps(items, separators=(",", ":")).encode():
        token, logits = pieces.index(bytes([byte])), np.zeros(len(pieces), np.float32)
        assert not follower.strikes([token], logits)
        follower.accept(token)
    assert clock.now > 1
