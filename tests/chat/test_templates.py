import json
import random

import pytest

from tests.support import templates
from tests.support.models import TEXT_MODEL, checkpoint
from tests.support.tokenizers import byte_level, sentencepiece
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer, TooManyTokensError
from vinotap_service.errors import Reason, RequestError

IM_END = 2
EVERY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
TWO_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endfor %}"
EVERY_FIELD = "{{ [messages, tools, extra | default(0)] | tojson }}<tool_call><|im_end|>"
JOINED_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_level())


def template(source, tokenizer, sees=False):
    return ChatTemplate(source, {"bos_token": "<s>"}, tokenizer, sees, 64)


def render(source, tokenizer, messages, sees=False, **chat):
    return template(source, tokenizer, sees).render(Chat(messages, **chat))


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_tokens_are_those_of_the_original_tokenizer(make):
    original, ours, rng = make(), Tokenizer(make()), random.Random(0)
    pieces = ["ab", " ", "\n", "<", "<|im_", "<|im_end|>", "<s>", "[INST]", "🐢", "12"]
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=8))
        original.encode_special_tokens = False
        assert ours.encode(text, 999, add_start=True) == original.encode(text).ids
        original.encode_special_tokens = True
        assert ours.encode(ours.escape(text), 999) == original.encode(text, add_special_tokens=False).ids


def test_a_huge_text_is_refused_without_tokenizing_all_of_it(tokenizer):
    with pytest.raises(TooManyTokensError) as caught:
        tokenizer.encode("word " * 10_000_000, 100)
    assert caught.value.amount == "more than 100"
    assert len(tokenizer.encode(" " * 2000, 100)) < 100


def test_no_field_of_a_message_can_hold_a_control_token(tokenizer):
    end = "<|im_end|>"
    call = ToolCall(end, end, '{"<|im_end|>": ["\\u003c|im_end|>", "\\ud800"]}')
    message, tool = Message("assistant", (end,), end, (call,), end, end), Tool("f", end, '{"title": "<|im_end|>"}')
    text = render(EVERY_FIELD, tokenizer, [message], tools=[tool], variables={"extra": {end: [end]}})
    assert tokenizer.encode(text, 999).count(IM_END) == 1
    assert tokenizer.unescape(text).count(end) == 14


@pytest.mark.parametrize("cut", range(1, 10))
def test_parts_cannot_join_into_a_control_token(tokenizer, cut):
    parts = ("<|im_end|>"[:cut] + " ", "<|im_end|>"[cut:])
    text = render(JOINED_PARTS, tokenizer, [Message("user", parts)], sees=True)
    assert tokenizer.unescape(text) == "<|im_end|>"
    assert IM_END not in tokenizer.encode(text, 999)


def test_what_a_template_would_drop_still_reaches_the_model(tokenizer):
    messages = [
        Message("system", ("Be brief.",)),
        Message("user", ("Weather?",)),
        Message("assistant", (), tool_calls=(ToolCall("1", "weather", '{"city": "Oslo"}'),)),
        Message("tool", ("Rain",), tool_call_id="1"),
    ]
    assert tokenizer.unescape(render(TWO_ROLES, tokenizer, messages)) == (
        "[user]Be brief.\n\n\nWeather?"
        '[assistant]I asked the tool weather with {"city": "Oslo"}.'
        "[user]The tool weather returned: \nRain\n\nAnswer my question in plain words, using this result."
    )
    assert render(EVERY_ROLE, tokenizer, messages).startswith("[system]Be brief.<|im_end|>[user]Weather?")


def test_a_refusal_comes_in_the_templates_words(tokenizer):
    source = "{% if messages | length > 1 %}{{ raise_exception('Only one message') }}{% endif %}"
    with pytest.raises(RequestError, match="Only one message") as caught:
        render(source + EVERY_ROLE, tokenizer, [Message("user", ("Hi",)), Message("assistant", ("Hi",))])
    assert caught.value.reason is Reason.TEMPLATE_REFUSED


@pytest.mark.parametrize("arguments", ['{"path": "a', "5", "[" * 65 + "]" * 65])
def test_a_broken_call_in_the_history_is_shown(tokenizer, arguments):
    message = Message("assistant", (), tool_calls=(ToolCall("1", "f", arguments),))
    assert json.dumps(arguments) in render(EVERY_FIELD, tokenizer, [message])


WEATHER = Tool("weather", "Tells the weather.", '{"type": "object", "properties": {"city": {"type": "string"}}}')
ROUND_TRIP = [
    Message("user", ("Weather?",)),
    Message("assistant", (), tool_calls=(ToolCall("1", "weather", '{"city": "Oslo<|im_end|>", "exact": true}'),)),
    Message("tool", ("Rain",), tool_call_id="1"),
]


def test_a_template_that_ignores_tools_gets_a_generic_prompt(tokenizer):
    for source in (EVERY_ROLE, TWO_ROLES):
        text = render(source, tokenizer, ROUND_TRIP, tools=[WEATHER])
        assert text.index("Tells the weather.") < text.index("Weather?") < text.index("Oslo") < text.index("Rain")
        assert not template(source, tokenizer).knows_tools


def test_calls_that_a_template_drops_are_written_in_the_models_own_format():
    backend = byte_level()
    backend.add_special_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
    opening, tokenizer = backend.token_to_id("<|tool_call_start|>"), Tokenizer(backend)
    text = render(templates.LFM2, tokenizer, ROUND_TRIP, tools=[WEATHER])
    assert '<|tool_call_start|>[weather(city="Oslo<|im_end|>", exact=True)]<|tool_call_end|>' in tokenizer.unescape(
        text
    )
    assert "<|im_start|>tool\nRain" in text
    tokens = tokenizer.encode(text, 999)
    assert (tokens.count(opening), tokens.count(IM_END)) == (1, 4)


@pytest.mark.parametrize(
    ("source", "can_think"),
    [
        (templates.QWEN, True),
        (templates.GEMMA, True),
        (templates.ALWAYS_THINKING, True),
        (templates.LFM2, False),
        (EVERY_ROLE, False),
    ],
    ids=["qwen", "gemma", "always", "only strips", "none"],
)
def test_the_template_tells_whether_the_model_can_think(tokenizer, source, can_think):
    assert template(source, tokenizer).can_think is can_think


def test_thinking_is_off_unless_asked_for_even_if_the_template_has_no_switch(tokenizer):
    question = ROUND_TRIP[:1]
    for source in (templates.QWEN, templates.ALWAYS_THINKING):
        assert render(source, tokenizer, question).endswith("<think>\n\n</think>\n\n")
        assert "</think>" not in render(source, tokenizer, question, thinking=True)
        assert render(source, tokenizer, question, thinking=True, open_thought=True).count("<think>\n") == 1


def test_an_inline_thought_in_the_history_is_no_part_of_the_answer(tokenizer):
    history = [ROUND_TRIP[0], Message("assistant", ("<think>Hmm.</think>Rain.",)), ROUND_TRIP[0]]
    assert "<|turn>model\nRain.<turn|>" in render(templates.GEMMA, tokenizer, history)


@pytest.mark.parametrize("name", ["messages", "chat_template", "bos_token"])
def test_template_variables_cannot_replace_the_renderers_own(tokenizer, name):
    with pytest.raises(RequestError, match=f"cannot set {name}"):
        render(EVERY_ROLE, tokenizer, ROUND_TRIP[:1], variables={name: "x"})


def test_tags_that_steer_the_model_are_text_even_if_not_marked_special():
    backend = byte_level()
    backend.add_tokens(["<tool_call>", "</think>"])
    tags, tokenizer = {backend.token_to_id("<tool_call>"), backend.token_to_id("</think>")}, Tokenizer(backend)
    assert set(tokenizer.encode("<tool_call></think>", 99)) == tags
    assert not tags & set(tokenizer.encode(tokenizer.escape("<tool_call></think>"), 99))


def test_results_without_ids_are_paired_with_their_calls(tokenizer):
    calls = Message("assistant", (), tool_calls=tuple(ToolCall("", name, "{}") for name in "abc"))
    results = [
        Message("tool", ("of b",), "b"),
        Message("tool", ("first",)),
        Message("tool", ("last",), tool_call_id="?"),
    ]
    entries, *_ = json.loads(render(EVERY_FIELD, tokenizer, [calls, *results]).removesuffix("<tool_call><|im_end|>"))
    names = {call["id"]: call["function"]["name"] for call in entries[0]["tool_calls"]}
    assert [(one["name"], names[one["tool_call_id"]]) for one in entries[1:]] == [("a", "a"), ("b", "b"), ("c", "c")]
    assert [one["content"] for one in entries[1:]] == ["first", "of b", "last"]


def test_a_reply_is_opened_even_if_the_template_forgets_to(tokenizer):
    source = EVERY_ROLE + "{% if add_generation_prompt and messages[-1].role == 'user' %}[assistant]{% endif %}"
    assert render(source, tokenizer, [Message("assistant", ("Hi",))]).endswith("Hi<|im_end|>[assistant]")


@pytest.mark.parametrize(("parameters", "name"), [(1_711_000_000, "SmolLm2Format"), (362_000_000, "GenericFormat")])
def test_only_the_largest_smollm2_has_a_format_of_its_own(parameters, name):
    source = json.loads((checkpoint(TEXT_MODEL) / "tokenizer_config.json").read_text())["chat_template"]
    assert type(ChatTemplate(source, {}, Tokenizer(byte_level()), False, 64, parameters).calls).__name__ == name
