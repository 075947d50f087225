import itertools
import json
import random

import pytest

from tests.support.replies import parse
from tests.support.tokenizers import byte_level
from vinotap_service.chat.formats.gemma import GemmaFormat
from vinotap_service.chat.formats.hermes import HermesFormat
from vinotap_service.chat.formats.lfm2 import Lfm2Format
from vinotap_service.chat.formats.thoughts import CHANNEL, THINK, tags_in
from vinotap_service.chat.reply.choice import ChoiceWriter, Style
from vinotap_service.chat.reply.events import Called, CallPiece, Reasoning, Text
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.logprobs import Score

QWEN, GEMMA = Syntax(THINK, calls=HermesFormat()), Syntax(CHANNEL, calls=GemmaFormat())
LFM2, OPENED = Syntax(THINK, calls=Lfm2Format()), Syntax(THINK, starts_in_thought=True)
FORMATTED = Syntax(THINK, starts_in_thought=True, calls=HermesFormat(), formatted=True)
GRANITE = Syntax(tags_in("<think></think><response></response>"))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
F = ("f", '{"a": 1}')

CASES = [
    (QWEN, "<think>\na < b\n</think>\n\nYes.\n", [("THOUGHT", "a < b"), ("ANSWER", "Yes.\n")]),
    (QWEN, "<think>\n\n</think>\n\n1 <t 2 <", [("ANSWER", "1 <t 2 <")]),
    (QWEN, "Use <think> and </think>.", [("ANSWER", "Use <think> and </think>.")]),
    (QWEN, CALL.replace("1", '"<think>"'), [("f", '{"a": "<think>"}')]),
    (OPENED, "a</think>b</think>c", [("THOUGHT", "a"), ("ANSWER", "bc")]),
    (GEMMA, '<|tool_call>call:f{a:<|"|>b', [("CUT", '{"a": "b')]),
    (LFM2, '<|tool_call_start|>[f(a="<|tool_call_end|>")]<|tool_call_end|>', [("f", '{"a": "<|tool_call_end|>"}')]),
    (QWEN, f"<think>{CALL}</think>Wait.{CALL}\n{CALL}\n", [("THOUGHT", CALL), ("ANSWER", "Wait."), F, F]),
    (QWEN, CALL.removesuffix("</tool_call>"), [F]),
    (QWEN, CALL.replace("1", '"</tool_call>"'), [("f", '{"a": "</tool_call>"}')]),
    (QWEN, f"<tool_call>oops</tool_call>{CALL}", [("ANSWER", "oops"), F]),
    (Syntax(muted=HermesFormat().tags), "a<tool_call>b</tool_call>", [("ANSWER", "ab")]),
    (Syntax(THINK, continues=True), "<think>a", [("ANSWER", "<think>a")]),
    (GRANITE, "<think>a</think><response>b</response>", [("THOUGHT", "a"), ("ANSWER", "b")]),
    (GRANITE, "<response>b", [("ANSWER", "<response>b")]),
    (OPENED, f"\nHmm.\n</think>\n\n{CALL}", [("THOUGHT", "Hmm."), ("ANSWER", CALL)]),
    (GEMMA, "<|channel>thought\nHmm.\n<channel|>Yes.", [("THOUGHT", "Hmm."), ("ANSWER", "Yes.")]),
    (GEMMA, "<|channel>Hmm.<channel|>" + "<|tool_call>call:f{a:1}<tool_call|>" * 2, [("THOUGHT", "Hmm."), F, F]),
    (LFM2, "<|tool_call_start|>[f(a=1), f(a=1)]<|tool_call_end|>Wait.", [F, F, ("ANSWER", "Wait.")]),
    (FORMATTED, 'a</think>\n\n"<think><tool_call>"', [("THOUGHT", "a"), ("ANSWER", '"<think><tool_call>"')]),
    (FORMATTED, f"</think>\n\n{CALL}", [F]),
]


@pytest.mark.parametrize(("syntax", "text", "expected"), CASES)
def test_every_split_gives_the_same_events(syntax, text, expected):
    assert parse(syntax, text) == expected  # a character at a time
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        if second - first < 12:
            assert parse(syntax, [text[:first], text[first:second], text[second:]]) == expected


@pytest.mark.parametrize("syntax", [QWEN, GEMMA, LFM2, OPENED, FORMATTED])
def test_any_mixture_of_tags_is_read_the_same_however_it_is_split(syntax):
    rng = random.Random(0)
    parts = [*syntax.tags, *(tag[:4] for tag in syntax.tags), "\n", " ", "a", '"', "[f()]", "call:f{}", '{"name": "f"}']
    for _ in range(1500):
        text, finish = "".join(rng.choices(parts, k=7)), rng.choice(["stop", "length"])
        cut = rng.randint(0, len(text))
        assert (
            parse(syntax, [text], finish)
            == parse(syntax, text, finish)
            == parse(syntax, [text[:cut], text[cut:]], finish)
        )


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (QWEN, "<think>\nab\n</think>\n\ncd"),
        (OPENED, "ab\n</think>\n\ncd"),
        (GEMMA, "<|channel>thought\nab\n<channel|>cd"),
    ],
)
def test_a_reply_cut_anywhere_leaks_no_piece_of_a_tag(syntax, text):
    for end in range(len(text) + 1):
        found = dict(parse(syntax, text[:end], "length"))
        assert "ab".startswith(found.get("THOUGHT", ""))
        assert "cd".startswith(found.get("ANSWER", ""))


@pytest.fixture(scope="module")
def write():
    backend = byte_level()
    backend.add_special_tokens(["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'])
    vocabulary = Vocabulary(backend, backend.get_vocab_size())

    def run(text, finish="stop", **style):
        writer, events = ChoiceWriter(0, vocabulary, Style(**style)), []
        for token in backend.encode(text).ids:
            events += [] if writer.ended else writer.push(token, Score(-1, []))
        return events + ([] if writer.ended else writer.finish(finish)), writer

    return run


def joined(events, kind):
    return "".join(event.text for event in events if type(event) is kind)


def test_stops_and_logprobs_concern_the_answer_only(write):
    events, writer = write("<|channel>thought\nstop here<channel|>Go and stop here", syntax=GEMMA, stops=(" stop",))
    assert (joined(events, Reasoning), joined(events, Text)) == ("stop here", "Go and")
    assert [one.token.data for event in events[:-1] for one in event.logprobs] == [b"Go", b" and"]
    assert writer.reasoning_tokens == 6


@pytest.mark.parametrize(
    ("tail", "expected"), [("<channel|>Yes.", "<think>Hmm.</think>Yes."), ("", "<think>Hmm.</think>")]
)
def test_inline_thoughts_are_always_closed(write, tail, expected):
    events, _ = write(f"<|channel>thought\nHmm.{tail}", "length", syntax=GEMMA, inline_thoughts=True)
    assert (joined(events, Text), joined(events, Reasoning)) == (expected, "")


@pytest.mark.parametrize(("single_call", "count"), [(False, 2), (True, 1)])
def test_calls_whose_tags_are_control_tokens(write, single_call, count):
    events, _ = write('<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>' * 2, syntax=GEMMA, single_call=single_call)
    calls = [event.call for event in events if isinstance(event, Called)]
    assert [call.arguments for call in calls] == ['{"a": "x"}'] * count
    assert len({call.id for call in calls}) == count
    assert events[-1].reason == "tool_calls"
    for index, call in enumerate(calls):
        first, *later = (one for one in events if isinstance(one, CallPiece) and one.index == index)
        assert (first.id, first.name, {(one.id, one.name) for one in later}) == (call.id, "f", {("", "")})
        assert "".join(one.arguments for one in (first, *later)) == call.arguments


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_call_that_has_no_end_is_no_call(write, finish):
    events, _ = write('<|tool_call>call:f{a:<|"|>half', finish, syntax=GEMMA)
    assert ({type(event) for event in events[:-1]}, events[-1].reason) == ({CallPiece}, "length")


def test_the_stop_string_is_named(write):
    assert write("one, two; three", stops=("three", ";"))[0][-1].stop_string == ";"


@pytest.mark.parametrize("layout", [{"indent": 2}, {"indent": "\t"}, {"separators": (" ,", ":")}])
def test_json_is_put_on_one_line(write, layout):
    value = {"a": [1, {}, 'b ,\n  ":\\'], "c d": {"e": None}}
    events, _ = write(f"\n {json.dumps(value, **layout)}\n", is_json=True)
    assert joined(events, Text) == json.dumps(value)
