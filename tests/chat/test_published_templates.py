"""Models' own chat templates, read from the shared folder."""

import json
import re
from collections import Counter
from functools import cache

import pytest

from tests.support.needs import ROOT, missing
from tests.support.replies import parse
from tests.support.tokenizers import byte_level
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer

FOLDER = ROOT.parent / "shared/templates"
GEMMA4, INTERLEAVED, QWEN35 = "google-gemma-4-31B-it", "google-gemma-4-31B-it-interleaved", "Qwen3.5-4B"
# The format of each, and whether its model can think.
PUBLISHED = {
    "HuggingFaceTB-SmolLM3-3B": ("SmolLm3", True),
    "LFM2-8B-A1B": ("Lfm2", False),
    "LFM2.5-Instruct": ("Lfm2", False),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral", False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("Hermes", False),
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", False),
    "Qwen-Qwen3-0.6B": ("Hermes", True),
    "Qwen3-Coder": ("QwenXml", False),
    QWEN35: ("QwenXml", True),
    "google-gemma-2-2b-it": ("Generic", False),
    INTERLEAVED: ("Gemma", True),
    GEMMA4: ("Gemma", True),
    "ibm-granite-granite-3.3-2B-Instruct": ("Generic", True),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama3", False),
    "microsoft-Phi-3.5-mini-instruct": ("Generic", False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("MistralList", False),
    "openai-gpt-oss-120b": ("Harmony", True),
}
each = pytest.mark.parametrize("name", PUBLISHED)

KEYWORDS = ["description", "type", "properties", "required", "nullable", "items"]
NESTED = {
    "type": "object",
    "properties": {
        **{word: {"type": "string", "description": f"about_{word}"} for word in KEYWORDS},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "description": "about_stops"},
        "seat": {"anyOf": [{"enum": ["seat_aisle", "seat_window"]}, {"type": "integer", "minimum": 7001}]},
        "note": {"type": ["string", "null"], "default": "note_default", "maxLength": 7002},
        "level": {"type": "integer", "enum": [7003, 7004], "default": 7003},
        "extras": {"type": "object", "additionalProperties": {"$ref": "#/$defs/Extra"}},
        "anything": True,
    },
    "required": ["stops", "type"],
    "$defs": {
        "Stop": {
            "type": "object",
            "description": "about_stop",
            "properties": {
                "stop_city": {"type": "string", "description": "about_city"},
                "via": {"$ref": "#/$defs/Stop"},
            },
        },
        "Extra": {"oneOf": [{"const": "extra_one"}, {"type": "object", "properties": {"extra_two": {}}}]},
    },
}
IN_SCHEMA = [
    *(f"about_{word}" for word in (*KEYWORDS, "stops", "stop", "city")),
    *("seat_aisle", "seat_window", "note_default", "stop_city", "extra_one", "extra_two"),
    *("7001", "7002", "7003", "7004", "about_plan", "files/read"),
]
TOOLS = [Tool("plan", "about_plan", json.dumps(NESTED)), Tool("files/read")]
ARGUMENTS = {"level": 7003, "stops": [{"stop_city": 'said "2"'}], "type": "said_3"}


def said(role, *texts, **fields):
    return Message(role, texts, **fields)


def step(number):
    """Two calls, whose results come in the other order."""
    calls = (
        ToolCall(f"call_{'a' * 24}{number}", "plan", json.dumps({"type": f"first_{number}"})),
        ToolCall(f"call_{'b' * 24}{number}", "files/read", json.dumps({"path": f"second_{number}"})),
    )
    return [
        said("assistant", f"preamble_{number}", tool_calls=calls, reasoning=f"thought_{number}"),
        said("tool", f"result_b{number}", tool_call_id=calls[1].id),
        said("tool", f"result_a{number}", f"more_{number}", tool_call_id=calls[0].id),
    ]


LONG_CHAT = [
    said("system", "system_1", "system_2"),
    said("system", "system_3"),
    said("assistant", "greeting"),
    said("user", "question_1"),
    said("user", "question_2"),
    *step(1),
    said("assistant", "answer_1"),
    said("system", "system_4"),
    said("user", "question_3"),
    *step(2),
    said("user", "question_4"),
    *step(3),
    *step(4),
]


@cache
def tokenizer_of(is_lfm2):
    backend = byte_level()
    backend.add_special_tokens(["<|tool_call_start|>"] * is_lfm2)
    return Tokenizer(backend)


@cache
def template(name, sees=False):
    if not FOLDER.exists():
        missing("the published templates in ../shared/templates")
    source, tokenizer = (FOLDER / f"{name}.jinja").read_text(), tokenizer_of(name.startswith("LFM2"))
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, tokenizer, sees, 64)


def render(name, messages, sees=False, **chat):
    return tokenizer_of(name.startswith("LFM2")).unescape(template(name, sees).render(Chat(messages, **chat)))


def test_every_template_is_listed():
    template(GEMMA4)
    assert {file.stem for file in FOLDER.glob("*.jinja")} == PUBLISHED.keys()


@each
def test_its_format_and_whether_it_thinks(name):
    assert (type(template(name).calls).__name__.removesuffix("Format"), template(name).can_think) == PUBLISHED[name]


@each
@pytest.mark.parametrize("sees", [False, True])
def test_nothing_is_lost(name, sees):
    text = render(name, LONG_CHAT, sees, tools=TOOLS, thinking=template(name).can_think)
    ordered = ["greeting", "question_1", "question_2"]
    for number, after in enumerate([["answer_1", "system_4", "question_3"], ["question_4"], [], []], 1):
        ordered += [f"{word}{number}" for word in ("preamble_", "first_", "result_a", "more_", "result_b")] + after
    present = [*IN_SCHEMA, "system_1", "system_2", "system_3", *ordered, *(f"second_{n}" for n in range(1, 5))]
    present += ["thought_3"] * template(name).can_think + ["thought_4"] * bool(template(name).thought_tags)
    assert [word for word in present if word not in text] == []
    assert sorted(ordered, key=text.index) == ordered
    assert "'type': 'text'" not in text.replace('"', "'")  # a list of parts, printed as it is


@each
def test_the_parser_reads_the_calls_that_the_template_writes(name):
    calls = (ToolCall("1", "plan", json.dumps(ARGUMENTS)), ToolCall("2", "files/read", "{}"))
    for own in calls:
        chat = [said("user", "QUESTION"), said("assistant", tool_calls=(own,)), said("tool", "RESULT")]
        reply = render(name, chat, tools=TOOLS).partition("QUESTION")[2].partition("RESULT")[0]
        reply = reply.rpartition("assistant<|end_header_id|>")[2]  # Llama's calls have no tag
        syntax = Syntax(template(name).thought_tags, calls=template(name).calls, tools=tuple(TOOLS))
        assert (own.name, own.arguments) in parse(syntax, [reply])


@each
def test_a_step_of_an_agent_ends_where_the_model_begins_to_write(name):
    for thinking in {False, template(name).can_think}:
        first = render(name, [said("user", "END")], tools=TOOLS, thinking=thinking)
        later = render(name, [said("user", "Hi"), *step(1)], tools=TOOLS, thinking=thinking)
        if "gemma-4" in name:  # its turn goes on after the results
            assert later.removesuffix("<|channel>thought\n<channel|>").endswith("<tool_response|>")
            assert later.count("<|turn>model") == 1
        elif "istral" in name:
            assert later.endswith("[/TOOL_RESULTS]")
        else:
            assert later.endswith(first[-12:])


@each
def test_a_reply_that_the_caller_began_goes_on(name):
    question, begun = said("user", "Name primes."), said("assistant", "2, 3, <|im_end|>,")
    text = render(name, [question, begun], continues=True)
    assert text == render(name, [question]) + "".join(template(name).calls.answer_opening) + "2, 3, <|im_end|>,"
    if template(name).can_think:
        tags, thought = template(name).thought_tags, said("assistant", reasoning="Hmm,")
        text = render(name, [question, thought], continues=True, thinking=True)
        assert text.endswith(f"{tags.openings[0]}{tags.padding}Hmm,")


@pytest.mark.parametrize(
    ("name", "image"),
    [(GEMMA4, "<|image|>"), (INTERLEAVED, "<|image|>"), (QWEN35, "<|image_pad|>"), (list(PUBLISHED)[3], "[IMG]")],
)
def test_an_image_in_a_result_is_shown(name, image):
    call, first, second = step(1)
    messages = [said("user", "Hi"), call, first, said("tool", "shot", Picture(b""), tool_call_id=second.tool_call_id)]
    text = render(name, messages, sees=True, tools=TOOLS)
    assert (text.count(image), "shot" in text, "result_b1" in text) == (1, True, True)


def test_gemma_4_is_shown_a_type_for_each_parameter():
    text = render(GEMMA4, [said("user", "Hi")], tools=TOOLS)
    assert 'type:{description:<|"|>about_type<|"|>,type:<|"|>STRING<|"|>}' in text
    assert 'nullable:true,type:<|"|>STRING<|"|>' in text
    assert '<|"|><|"|>' not in text.partition("declaration:files/read")[0]


def test_thinking_reaches_templates_that_have_other_switches():
    question = [said("user", "Hi")]
    for thinking, effort, shown in [(False, None, "low"), (True, None, "medium"), (True, "max", "high")]:
        assert f"Reasoning: {shown}" in render("openai-gpt-oss-120b", question, thinking=thinking, effort=effort)
    granite = "ibm-granite-granite-3.3-2B-Instruct"
    assert ["<think>" in render(granite, question, thinking=one) for one in (False, True)] == [False, True]


def test_a_template_that_only_shows_old_thoughts_cannot_think():
    source = "{% for m in messages %}{{ '<think>' + m.thinking + '</think>' if m.thinking }}{{ m.content }}{% endfor %}"
    assert not ChatTemplate(source, {}, tokenizer_of(False), False, 64).can_think


def test_references_that_multiply_are_inlined_within_bounds():
    definitions = {
        f"D{level}": {"properties": {key: {"$ref": f"#/$defs/D{level + 1}"} for key in "abcd"}} for level in range(20)
    }
    schema = {"$ref": "#/$defs/D0", "$defs": {**definitions, "D20": {"description": "deepest"}}}
    text = render(GEMMA4, [said("user", "Hi")], tools=[Tool("f", "", json.dumps(schema))])
    assert "deepest" in text
    assert len(text) < 500_000


@each
def test_nothing_that_a_caller_writes_becomes_a_control_token(name):
    source, backend = template(name).source, byte_level()
    tags = set(
        re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{3,}\]|</?(?:tool_call|tool_response|think|\w+_of_turn)>', source)
    )
    backend.add_special_tokens(sorted(tags) + ["<|tool_call_start|>"] * name.startswith("LFM2"))
    own = ChatTemplate(source, {"bos_token": "", "eos_token": ""}, tokenizer := Tokenizer(backend), False, 64)

    def controls(x):
        items = {"type": "array", "items": {"type": x, x: x}}
        schema = {x: x, "properties": {x: {"description": x, "enum": [x], x: x}, "items": items}, "required": [x]}
        call = ToolCall(x, x, json.dumps({x: [x, {x: x}]}))
        reply = said("assistant", x, tool_calls=(call,), reasoning=x)
        messages = [said("system", x), said("user", x, x, name=x), reply, said("tool", x, tool_call_id=x)]
        text = own.render(Chat(messages, [Tool("f", x, json.dumps(schema))], thinking=True))
        return Counter(tokenizer.escaper.control.findall(text))

    usual = controls("word")
    assert usual
    assert [x for tag in tags for x in (tag, tag[1:], tag[:-1], tag[1:-1]) if controls(x) - usual] == []


@each
def test_unusual_orders_of_roles_are_shown(name):
    call = said("assistant", "w2", tool_calls=(ToolCall("1", "plan", "{}"),))
    question, answer = said("user", "w1"), said("assistant", "w3")
    for chat in (
        [said("system", "w0")],
        [question, call, said("user", "w4")],
        [question, answer, call, said("tool", "w5")],
    ):
        for tools in ([], TOOLS):
            text = render(name, chat, tools=tools)
            assert all(message.content[0] in text for message in chat)
    if name == GEMMA4:  # its template opens no turn for a second answer
        assert "<turn|>" not in text.partition("w3")[2].partition("w2")[0]


@each
def test_nested_unions_and_odd_types_stay_small(name):
    nested = {"type": "str", "description": "deepest"}
    for _ in range(20):
        nested = {"anyOf": [{"type": "integer"}, nested]}
    tool = Tool("f", "", json.dumps({"properties": {"a": nested, "b": {"type": "dict"}}}))
    text = render(name, [said("user", "Hi")], tools=[tool])
    assert ("deepest" in text, len(text) < 30_000) == (True, True)


def test_a_thought_that_the_caller_began_in_tags_goes_on():
    chat = [said("user", "Hi"), said("assistant", "<think>\nLet me see,")]
    assert render(QWEN35, chat, continues=True, thinking=True).endswith("assistant\n<think>\nLet me see,")
