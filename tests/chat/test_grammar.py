import json
import pickle

import numpy as np
import pytest

from tests.support.tokenizers import byte_level, sentencepiece
from vinotap_service.chat.formats import FORMATS
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.grammar import CallRule, GrammarCompiler, OutputFormat, regex_grammar
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guide
from vinotap_service.errors import RequestError

ENDS = frozenset({1, 2})


@pytest.mark.parametrize("fast_forward", [False, True])
@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_random_logits_give_the_format_with_either_kind_of_tokenizer(make, fast_forward):
    backend, rng = make(), np.random.default_rng(0)
    vocabulary = Vocabulary(backend, backend.get_vocab_size() + 5)
    compiler = GrammarCompiler(Tokenizer(backend), vocabulary.token_bytes, ENDS, 64)
    schema = {"properties": {"ab": {"const": "<s> ab <|im_end|> 🐢"}, "n": {"enum": [1, 2]}}, "required": ["ab", "n"]}
    closed = json.dumps(schema | {"type": "object", "additionalProperties": False})
    grammar = compiler.matcher(compiler.write(OutputFormat("json_schema", closed), None))
    for _ in range(10):
        guide, tokens = Guide(grammar, None, [], ENDS).fork(), []
        while not ENDS & set(tokens[-1:]):
            token = guide.forced() if fast_forward else None
            logits = rng.normal(size=len(vocabulary)).astype(np.float32)
            tokens.append(int(guide.mask(logits).argmax()) if token is None else token)
            guide.accept(tokens[-1])
        assert not vocabulary.controls & set(tokens[:-1])
        assert json.loads(b"".join(vocabulary[token] for token in tokens[:-1]))["ab"] == "<s> ab <|im_end|> 🐢"


@pytest.fixture(scope="module")
def tools():
    backend = byte_level()
    backend.add_special_tokens(["<|tool_call>", "<tool_call|>"])
    vocabulary = Vocabulary(backend, backend.get_vocab_size())
    return GrammarCompiler(Tokenizer(backend), vocabulary.token_bytes, ENDS, 64), vocabulary


@pytest.mark.parametrize("syntax", FORMATS, ids=repr)
def test_a_rule_for_calls_crosses_between_processes(syntax):
    rule = CallRule(syntax, (Tool("f", "", "{}"),), True, False)
    assert {rule} == {pickle.loads(pickle.dumps(rule))}


def test_formats_of_different_classes_differ():
    assert len(set(FORMATS)) == len(FORMATS)


def test_only_kept_matchers_take_room_in_the_cache(tools):
    compiler, _ = tools
    kept = compiler.matcher(regex_grammar("kept"))
    for number in range(40):
        text = compiler.write(OutputFormat("regex", f"a{number}"), None)
        assert text == regex_grammar(f"a{number}")
        compiler.matcher(text, keep=False)
    assert compiler.matcher(regex_grammar("kept")) is kept
    for number in range(40):
        compiler.matcher(regex_grammar(f"a{number}"))
    assert compiler.matcher(regex_grammar("kept")) is not kept


def test_writing_a_grammar_checks_it(tools):
    compiler, _ = tools
    rule = CallRule(FORMATS[-1], (Tool("f", "", '{"properties": {"a": {"$ref": "#/no"}}}', strict=True),), True, False)
    for arguments, field in [((OutputFormat("regex", "("), None), "output_format"), ((None, rule), "tools")]:
        with pytest.raises(RequestError, match="cannot be enforced") as caught:
            compiler.write(*arguments)
        assert caught.value.field == field
