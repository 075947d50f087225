"""Each format's calls: as its makers write them, as models slip, and however the reply is cut into pieces."""

import json
import random
from dataclasses import replace

import pytest

from tests.support.replies import parse
from vinotap_service.chat.formats import FORMATS
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.gemma import GemmaFormat
from vinotap_service.chat.formats.harmony import HarmonyFormat
from vinotap_service.chat.formats.hermes import HermesFormat
from vinotap_service.chat.formats.lfm2 import Lfm2Format
from vinotap_service.chat.formats.llama3 import Llama3Format
from vinotap_service.chat.formats.mistral import MistralFormat, MistralListFormat
from vinotap_service.chat.formats.qwen_xml import QwenXmlFormat
from vinotap_service.chat.formats.smollm2 import SmolLm2Format
from vinotap_service.chat.formats.thoughts import THINK
from vinotap_service.chat.reply.parser import ReplyParser, Syntax

TYPED = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "on": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "one": {"oneOf": [{"type": "string"}, {"type": "null"}]},
    "items": {"$ref": "#/$defs/Items"},
}
SCHEMA = json.dumps({"properties": TYPED, "$defs": {"Items": {"type": "array"}}})
TOOLS = (Tool("f", "", SCHEMA), Tool("files/read"))
HERMES, GEMMA, LFM2, XML, LLAMA = HermesFormat(), GemmaFormat(), Lfm2Format(), QwenXmlFormat(), Llama3Format()
HARMONY = HarmonyFormat()
Q = '<|"|>'


def syntax_of(calls):
    return Syntax(calls.thought_tags or THINK, calls=calls, tools=TOOLS)


def block(calls, body):
    return calls, calls.opening + body + calls.closing


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function=f>\n{parameters}</function>"


CASES = [
    (*block(HERMES, '\n{"name": "f", "arguments": {\n  "a" : 1\n}}\n'), [("f", {"a": 1})]),
    (*block(HERMES, '{"arguments": "{\\"a\\": 1}", "name": "f"}'), [("f", {"a": 1})]),
    (*block(HERMES, '[{"name": "f"}, {"name": "g", "parameters": {"a": "\n"}}]'), [("f", {}), ("g", {"a": "\n"})]),
    (*block(HERMES, r'{"name": "f", "arguments": {"a": "\ud83d\udc22\u00e9\ud800"}}'), [("f", {"a": "🐢é\ufffd"})]),
    (*block(HERMES, "{'name': 'f', 'arguments': {'a': True, 'b': [1, 2,],}"), [("f", {"a": True, "b": [1, 2]})]),
    (*block(HERMES, '{"name": "f", "arguments": {"a": "unclosed}}\n'), [("f", {"a": "unclosed"})]),
    (*block(HERMES, '{"name": "f", "arguments": {"a": "}</tool_call>"}}'), [("f", {"a": "}</tool_call>"})]),
    (*block(HERMES, '{"name": "f", "arguments": {"a": NaN, "b": 007}}'), [("f", {"a": "NaN", "b": "007"})]),
    (*block(HERMES, '{"name": "f", "arguments": [1]}'), [("ANSWER", '{"name": "f", "arguments": [1]}')]),
    (*block(HERMES, '{"name": "f"} Done.'), [("f", {}), ("ANSWER", "Done.")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "half a fi', [("CUT", '{"a": "half a fi')]),
    (*block(SmolLm2Format(), '[{"name": "f", "arguments": {}}, {"name": "f"}]'), [("f", {}), ("f", {})]),
    (SmolLm2Format(), "<tool_call>[]</tool_call>No tool fits.", [("ANSWER", "No tool fits.")]),
    (*block(GEMMA, "call:files/read{}"), [("files/read", {})]),
    (
        *block(GEMMA, f'call:f{{a:{Q}x, y: "z" \\{{{Q},b:[1,{Q}{Q},{{c d:true}}],e:None,{Q}g{Q}:-2.5}}'),
        [("f", {"a": 'x, y: "z" \\{', "b": [1, "", {"c d": True}], "e": None, "g": -2.5})],
    ),
    (*block(GEMMA, f"call:f{{a:{Q}unclosed}}"), [("f", {"a": "unclosed"})]),
    (*block(GEMMA, "call:f{a:'single',b:\"double\"}"), [("f", {"a": "single", "b": "double"})]),
    (*block(GEMMA, "call:f{a:Paris, France (EU),b:2}"), [("f", {"a": "Paris, France (EU)", "b": 2})]),
    (*block(LFM2, '[get_status(candidate_id="12345")]'), [("get_status", {"candidate_id": "12345"})]),
    (
        *block(LFM2, "[a.b-c(from='x=(1', ok=True, no=false, d={'k': [None, (1, 2)]}), g()]"),
        [("a.b-c", {"from": "x=(1", "ok": True, "no": False, "d": {"k": [None, [1, 2]]}}), ("g", {})],
    ),
    (*block(LFM2, r"""[f(q='it's', p="C:\Users")]"""), [("f", {"q": "it's", "p": r"C:\Users"})]),
    (*block(LFM2, "f(a='two\nlines', b='''x', y''')"), [("f", {"a": "two\nlines", "b": "x', y"})]),
    (*block(LFM2, '[{"name": "f", "arguments": {"a": 1}}]'), [("f", {"a": 1})]),
    (
        *block(XML, xml(text="1", count="1", on="True", maybe="None", items='[{"a": "b"}]', other="[2]", more="x y")),
        [
            (
                "f",
                {
                    "text": "1",
                    "count": 1,
                    "on": True,
                    "maybe": None,
                    "items": [{"a": "b"}],
                    "other": [2],
                    "more": "x y",
                },
            )
        ],
    ),
    (
        *block(XML, xml(text='\n  "a" <b>\n', maybe="None left")),
        [("f", {"text": '\n  "a" <b>\n', "maybe": "None left"})],
    ),
    (XML, f"Wait.{xml(count=2)}\n</tool_call>", [("ANSWER", "Wait."), ("f", {"count": 2})]),
    (
        *block(XML, "<function=f>\n<parameter=text>\na\n<parameter=count>2</parameter>"),
        [("f", {"text": "a", "count": 2})],
    ),
    (
        *block(XML, xml(other='"Hi" she said', items="a.py, b.py", count="1,000", one="123")),
        [("f", {"other": '"Hi" she said', "items": "a.py, b.py", "count": "1,000", "one": "123"})],
    ),
    (*block(XML, "<function=f>\n<parameter=count>\n5\n</function>\n"), [("f", {"count": 5})]),
    (*block(HERMES, '{"name": "f", "arguments": {"s": "a" "n": 1}}'), [("f", {"s": "a", "n": 1})]),
    (*block(HERMES, '{"name": "f", "arguments": {"s": "print("a", b)",}}'), [("f", {"s": 'print("a", b)'})]),
    (XML, "A tag such as <function=x> is text.", [("ANSWER", "A tag such as <function=x> is text.")]),
    (XML, "<tool_call>\n<function=f>\n<parameter=text>\nhalf", [("CUT", '{"text": "half')]),
    (LLAMA, '{"name": "f", "parameters": {"a": 1}}; {"name": "f"}', [("f", {"a": 1}), ("f", {})]),
    (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', [("f", {})]),
    (LLAMA, '{"name": "Ada", "age": {"name": "f"}}', [("ANSWER", '{"name": "Ada", "age": {"name": "f"}}')]),
    (LLAMA, 'Write {"name": "f"}', [("ANSWER", 'Write {"name": "f"}')]),
    (
        *block(MistralListFormat(), ' [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}, {"name": "g"}]'),
        [("f", {"a": 1}), ("g", {})],
    ),
    (
        MistralFormat(),
        'Wait.[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}[TOOL_CALLS]files/read[ARGS]{}',
        [("ANSWER", "Wait."), ("f", {"a": 1}), ("files/read", {})],
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|> Yes, to=functions.f",
        [("THOUGHT", "Hmm."), ("ANSWER", " Yes, to=functions.f")],
    ),
    (
        HARMONY,
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.files/read <|constrain|>json<|message|>{"a":1}',
        [("ANSWER", "Wait."), ("files/read", {"a": 1})],
    ),
    (HARMONY, " to=functions.f<|channel|>commentary json<|message|>{}", [("f", {})]),
    (
        HARMONY,
        "<|channel|>final<|message|>A<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}",
        [("ANSWER", "A"), ("f", {})],
    ),
]


def as_parsed(expected):
    return [(name, one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)) for name, one in expected]


def assert_every_cut_gives(expected, syntax, text):
    assert parse(syntax, [text]) == parse(syntax, text) == expected
    for cut in range(len(text) + 1):
        assert parse(syntax, [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(("calls", "text", "expected"), CASES, ids=lambda one: one[:30] if isinstance(one, str) else "")
def test_what_models_write(calls, text, expected):
    assert_every_cut_gives(as_parsed(expected), syntax_of(calls), text)


def test_beside_a_format_an_answer_that_names_a_tool_is_no_call():
    syntax, answer = Syntax(calls=LLAMA, tools=TOOLS, formatted=True), '{"name": "f", "why": "it fits"}'
    assert_every_cut_gives([("ANSWER", answer)], syntax, answer)
    assert_every_cut_gives([("f", "{}")], syntax, '<|python_tag|>{"name": "f", "parameters": {}}')


def test_qwens_call_ends_a_thought_unless_something_waits_for_its_closing_tag():
    syntax, text = Syntax(THINK, True, XML, tools=TOOLS), "Hmm. " + XML.write([("f", {})], str)
    assert_every_cut_gives([("THOUGHT", text)], syntax, text)
    assert_every_cut_gives([("THOUGHT", "Hmm. "), ("f", "{}")], replace(syntax, free_thought=True), text)


def random_value(rng, depth=0):
    words = ["a", " ", "\n", '"', "'", "\\", "}", "]", ")", ",", ":", "=", "<", "é", "🐢", "None", "1"]
    kinds = [lambda: "".join(rng.choices(words, k=5)), lambda: rng.choice([None, True, 0, -1.5e30])]
    if depth < 2:
        kinds.append(lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(3))])
        kinds.append(lambda: {key: random_value(rng, depth + 1) for key in rng.sample(["x y", 'q"', "z"], 2)})
    return rng.choice(kinds)() if depth else kinds[0]()


@pytest.mark.parametrize("calls", FORMATS, ids=repr)
def test_what_is_written_reads_back_however_it_is_cut(calls):
    rng = random.Random(0)
    for _ in range(6):
        made = [("f", {"text": random_value(rng), "items": [random_value(rng, 1)], "count": 3}), ("files/read", {})]
        tags = syntax_of(calls).thought
        text = f"{tags.openings[0]}Hm{tags.closing}{tags.gap}"
        assert_every_cut_gives([("THOUGHT", "Hm"), *as_parsed(made)], syntax_of(calls), text + calls.write(made, str))


@pytest.mark.parametrize("calls", FORMATS, ids=repr)
def test_a_damaged_reply_is_read_the_same_however_it_is_cut_and_every_whole_call_is_json(calls):
    rng, syntax, whole = random.Random(0), syntax_of(calls), 0
    sound = "Hi" * (calls != LLAMA) + calls.write([("f", {"text": "a b", "items": [1, {"k": "v"}]}), ("f", {})], str)
    junk = [*syntax.tags, *"{}[](),:=\"'\\ \n", "\\u12", "", ""]
    for _ in range(250):
        text, finish = sound, rng.choice(["stop", "length"])
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(junk) + text[at + rng.choice([0, 1, 3, 200]) :]
        cut, found = rng.randint(0, len(text)), parse(syntax, [text], finish)
        assert found == parse(syntax, text, finish) == parse(syntax, [text[:cut], text[cut:]], finish), text
        arguments = [json.loads(one) for name, one in found if name not in ("ANSWER", "THOUGHT", "CUT")]
        assert all(isinstance(one, dict) for one in arguments)
        whole += len(arguments)
    assert whole > 50


@pytest.mark.parametrize("calls", FORMATS, ids=repr)
def test_arguments_stream_and_a_call_cut_short_leaves_nothing_in_the_answer(calls):
    paragraph = "word " * 20
    text = calls.write([("f", {"text": paragraph})], str)
    for end in range(len(text)):
        assert {name for name, _ in parse(syntax_of(calls), [text[:end]], "length")} <= {"CUT", "f"}
    [piece] = ReplyParser(syntax_of(calls)).push(text[: text.index(paragraph) + 50])
    assert (piece.name, piece.text, piece.partial) == ("f", '{"text": "' + paragraph[:50], True)


def test_endless_nesting_is_still_json():
    [(_, arguments)] = parse(syntax_of(HERMES), ['<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 3000 + "1"])
    assert arguments.count("[") == 3000
    json.loads(arguments)
