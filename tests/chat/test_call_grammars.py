"""Random logits under each format's grammar: its parser must read valid calls from whatever they give."""

import json

import jsonschema
import numpy as np
import pytest

from tests.support.replies import parse
from tests.support.tokenizers import byte_level
from vinotap_service.chat.formats import FORMATS, STEERING_TAGS
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.grammar import CallRule, GrammarCompiler, OutputFormat
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guide

ENDS = frozenset({1, 2})
CLOSED = {"type": "object", "additionalProperties": False}
PARAMETERS = {
    "text": {"type": "string"},
    "unit": {"anyOf": [{"enum": ["1", "a b"]}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "either": {"type": ["integer", "boolean"]},
    "list": {"type": "array", "items": {"$ref": "#/$defs/Flag"}, "maxItems": 2},
}
SCHEMAS = {
    "files/read": {**CLOSED, "properties": PARAMETERS, "required": list(PARAMETERS), "$defs": {"Flag": {"const": 1}}},
    "free": {"type": "object", "additionalProperties": {"const": 1}, "maxProperties": 1},
}
TOOLS = tuple(Tool(name, "", json.dumps(schema), strict=True) for name, schema in SCHEMAS.items())


@pytest.fixture(scope="module", params=[True, False], ids=["tags as tokens", "tags as text"])
def parts(request):
    backend = byte_level()
    backend.add_special_tokens([tag for tag in sorted(STEERING_TAGS) if request.param])
    vocabulary = Vocabulary(backend, backend.get_vocab_size())
    tokenizer = Tokenizer(backend)
    return GrammarCompiler(tokenizer, vocabulary.token_bytes, ENDS, 64), vocabulary, tokenizer


def walk(compiler, vocabulary, grammar, rng):
    """Prefers the bytes that close things, so that it ends."""
    closers = [token for token, data in enumerate(vocabulary.token_bytes) if data in (b'"', b"}", b"]", b",")]
    guide, tokens, due = Guide(compiler.matcher(grammar), None, [], ENDS).fork(), [], b""
    while not ENDS & set(tokens[-1:]):
        logits = rng.random(len(vocabulary), np.float32)
        logits[[*closers, *ENDS]] += rng.random() < 0.4
        assert len(tokens) < 500, vocabulary.decode(tokens)
        if not due and "<parameter=text>\n" in (text := vocabulary.decode(tokens)) and "</parameter>" not in text:
            due = rng.choice([b'"a" <b>', b"1", b"\n"]) + b"\n</parameter>"  # which chance would never spell
        if due:
            logits[vocabulary.token_bytes.index(due[:1])] += 2
        tokens.append(int(guide.mask(logits).argmax()))
        due = due[1:]
        guide.accept(tokens[-1])
    return vocabulary.decode(tokens[:-1])


@pytest.mark.parametrize("calls", FORMATS, ids=repr)
def test_required_calls_are_valid(parts, calls):
    (compiler, vocabulary, _), rng = parts, np.random.default_rng(0)
    for tool in TOOLS:
        grammar = compiler.write(None, CallRule(calls, (tool,), required=True, several=False))
        for _ in range(3):
            text = walk(compiler, vocabulary, grammar, rng)
            [(name, arguments)] = parse(Syntax(calls=calls, tools=TOOLS), [text])
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.mark.parametrize("calls", FORMATS, ids=repr)
def test_a_model_that_may_choose_can_call_or_answer(parts, calls):
    compiler, _, tokenizer = parts
    tool, opening = Tool("f", "", '{"properties": {"a": {"type": "integer"}}}'), "".join(calls.answer_opening)
    rule, output = (
        CallRule(calls, (tool,), required=False, several=True),
        OutputFormat("json_schema", "{}", calls.answer_opening),
    )

    def accepts(text, output=None):
        matcher = compiler.matcher(compiler.write(output, rule)).deep_copy()
        return matcher.consume_tokens(tokenizer.encode_continuation(text)) and matcher.is_accepting()

    def written(value):
        return calls.write([("f", {"a": value})], str).replace("f(a=1)", '{"name": "f", "arguments": {"a": 1}}')

    assert accepts(written(1))
    assert not accepts(written("x"))
    assert accepts(f"{opening}It rains.")
    if "<function=" in written(1):  # Qwen3-Coder may leave the first tag out
        assert [accepts("So." + written(one).removeprefix(calls.opening)) for one in (1, "x")] == [True, False]
    assert accepts(written(1), output)
    assert accepts(opening + '{"name": 1}', output)
    assert not accepts(f"{opening}It rains.", output)
