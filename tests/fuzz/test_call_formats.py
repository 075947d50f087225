"""The parser of replies, with each format of tool calls."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from tests.chat.test_calls import CASES, HERMES, LFM2, TOOLS, XML, as_parsed, syntax_of
from tests.fuzz.cases import calls_made_by, chunks, damaged, fuzz, json_object, json_value, text
from tests.support.replies import parse
from vinotap_service.chat.formats import FORMATS, thoughts
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.parameters import alternatives, types_of
from vinotap_service.chat.reply.stops import StopFilter

NO_CALLS = "ANSWER", "THOUGHT", "CUT"
SIGNS = [*"{}[](),:=\"'\\ \n<>", '"""', "\\u12", "\\ud83d", "null", '"name"', '"arguments"', '"id": ', "1e999"]
WORDS = ["<function=f>", "</function>", "<parameter=text>", "<parameter=items>", "</parameter>", " to=functions.f"]
MARK = "\u2603"  # in no tag, so it must come out somewhere

each_format = pytest.mark.parametrize("calls", FORMATS, ids=repr)


def random_calls(rng):
    """Qwen's XML reads the type of a value from the tool's schema."""
    values = {"text": text(rng), "items": [json_value(rng), json_object(rng)], "count": rng.randint(-9, 9)}
    return [("f", dict(rng.sample(list(values.items()), rng.randint(0, 3)))) for _ in range(rng.randint(1, 2))]


def damaged_reply(rng, calls, junk=()):
    syntax = syntax_of(calls)
    seen = [written for one, written, _ in CASES if one.tags == calls.tags]
    sound = rng.choice([calls.write(random_calls(rng), str), rng.choice(seen)])
    sound = rng.choice(["", "Hi", "Hm".join(syntax.thought.tags[-2:])]) + sound + rng.choice(["", "", "Bye", sound])
    return damaged(rng, sound, [*junk, *SIGNS, *WORDS, *syntax.tags * 3])


@each_format
def test_what_is_written_reads_back(calls):
    def make(rng):
        made = random_calls(rng)
        return made, chunks(rng, calls.write(made, str))

    def check(case):
        assert parse(syntax_of(calls), case[1]) == as_parsed(case[0])

    fuzz(30, make, check)


@each_format
def test_any_reply_reads_the_same_however_it_is_cut_and_each_whole_call_is_a_json_object(calls):
    def make(rng):
        flags = ["starts_in_thought", "formatted", "free_thought", "continues"]
        syntax = replace(syntax_of(calls), **{flag: rng.random() < 0.2 for flag in flags})
        if not calls.thought_tags and rng.random() < 0.3:
            syntax = replace(syntax, thought=rng.choice(thoughts.COMMON))
        syntax = replace(syntax, tools=tuple(replace(tool, strict=rng.random() < 0.2) for tool in TOOLS))
        return syntax, chunks(rng, damaged_reply(rng, calls, syntax.tags)), rng.choice(["stop", "stop", "length"])

    def check(case):
        syntax, pieces, finish = case
        found = parse(syntax, pieces, finish)
        assert found == parse(syntax, ["".join(pieces)], finish) == parse(syntax, "".join(pieces), finish)
        arguments = [json.loads(one, parse_constant=pytest.fail) for name, one in found if name not in NO_CALLS]
        assert all(isinstance(one, dict) for one in arguments)
        str(found).encode()  # no half of a surrogate pair
        return len(arguments)

    assert sum(fuzz(60, make, check)) > 10


@each_format
def test_a_reply_with_no_call_loses_no_text(calls):
    def check(reply):
        found = parse(syntax_of(calls), [reply])
        has_header = calls.answer_opening and re.search(r"<\|channel\|>| to=functions\.", reply)
        if has_header or any(name not in ("ANSWER", "THOUGHT") for name, _ in found):
            return False
        assert "".join(one for _, one in found).count(MARK) == reply.count(MARK)
        return True

    assert any(fuzz(100, lambda rng: damaged_reply(rng, calls, [MARK] * 40), check))


@each_format
def test_the_work_is_linear_in_a_reply_that_repeats_itself(calls):
    def make(rng):
        sound = calls.write(random_calls(rng), str)
        start = rng.choice([0, rng.randrange(len(sound))])
        unit = sound[start : start + rng.randrange(30)] + "".join(rng.choices(SIGNS + WORDS, k=rng.randrange(3)))
        return sound[:start], unit

    fuzz(2, make, lambda case: assert_linear(calls, *case))


def assert_linear(calls, start, unit):
    work = [calls_made_by(parse, syntax_of(calls), start + unit * count) for count in (12, 48)]
    assert work[1] < 6 * work[0]


@pytest.mark.parametrize("calls", [one for one in FORMATS if len(one.tags) < 3], ids=repr)
def test_blocks_that_never_end_are_not_each_read_to_the_end_of_the_reply(calls):
    unit = calls.tags[0] + '{"id": \'' + MARK
    assert_linear(calls, "", unit)
    found = parse(syntax_of(calls), [unit * 20])
    assert found == parse(syntax_of(calls), unit * 20)
    assert Counter("".join(one for _, one in found))[MARK] == 20


def test_a_call_within_a_block_that_never_ends_is_still_found():
    broken = '{"id": \'unclosed'
    found = parse(syntax_of(HERMES), [HERMES.opening + broken + HERMES.write([("f", {})], str)])
    assert found == [("ANSWER", broken), ("f", "{}")]


def test_pythons_escapes_count_in_a_call_that_is_python():
    found = parse(syntax_of(LFM2), [LFM2.opening + r"""f(a="\x00'", b='\U000e0001\Uffffffff')"""])
    assert found == as_parsed([("f", {"a": "\0'", "b": "\U000e0001\\Uffffffff"})])
    found = parse(syntax_of(HERMES), [HERMES.opening + r'{"name": "f", "arguments": {"a": "C:\x86"}}'])
    assert found == as_parsed([("f", {"a": "C:\\x86"})])


def test_any_schema_of_a_tool_can_be_looked_into():
    def schema(rng, depth=3):
        if not depth or rng.random() < 0.2:
            return json_value(rng, 1)
        makers = {
            "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/properties/p", "#/anyOf/0", "#/%"]),
            "type": lambda: rng.choice(["string", "null", ["array", "string"], json_value(rng, 1)]),
            "$defs": lambda: {"a": schema(rng, depth - 1)},
            "properties": lambda: {"p": schema(rng, depth - 1)},
            **dict.fromkeys(("enum", "const"), lambda: json_value(rng, 2)),
            **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [schema(rng, depth - 1)] * rng.randrange(3)),
        }
        return {key: makers[key]() for key in rng.sample(list(makers), rng.randrange(4))}

    def make(rng):
        root = {"$defs": {"a": schema(rng)}, "properties": {"p": schema(rng)}}
        return Tool("f", "", json.dumps(root), rng.random() < 0.5), rng.choice(["1", "[1]", "null", "a b"])

    def check(case):
        syntax = replace(syntax_of(XML), tools=case[:1])
        [(name, arguments)] = parse(syntax, [XML.write([("f", {"p": case[1]})], str)])
        assert (name, list(json.loads(arguments))) == ("f", ["p"])

    fuzz(300, make, check)


def test_a_wide_union_that_refers_to_itself_is_not_multiplied_out():
    def work(width):
        root = {"anyOf": [{"$ref": "#"}] * width}
        assert types_of(alternatives(root, root)) == set()
        return calls_made_by(alternatives, root, root)

    assert work(10_000) < 1000


def test_stop_strings_cut_where_a_search_of_the_whole_text_does():
    def make(rng):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(rng.randrange(4))]
        return stops, chunks(rng, "".join(rng.choices("abc", k=20)))

    def check(case):
        (stops, pieces), said = case, ""
        whole, stop_filter = "".join(pieces), StopFilter(stops)
        for piece in [*pieces, None]:
            if not stop_filter.matched:
                said += stop_filter.push(piece or "", last=piece is None)
        assert said == whole[: min((whole.find(stop) for stop in stops if stop in whole), default=None)]

    fuzz(500, make, check)
