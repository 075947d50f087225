"""Each family's published template from request to reply, and filling in the middle, on a model with all their tags.

The weights are random, so grammars, budgets and biases decide what it writes.
"""

import json

import pytest
import transformers

from tests.support import templates, tiny
from tests.support.api import GrpcApi, HttpApi, json_schema, tool, user
from tests.support.in_process import LocalService
from tests.support.needs import ROOT, missing
from tests.support.tiny.parts import TEXT, new_tokenizer, save
from vinotap.v1.generation_pb2 import AutocompleteRequest

pytestmark = pytest.mark.slow

HI = [user("Hi")]
SWITCH = tool("rooms/switch", on={"type": "boolean"}, room={"enum": ['the "hall"', "attic"]})
COLOURS = ["red", "green", "blue", "pink", "grey", "teal", "cyan", "plum"]
EACH_ONCE = {"type": "array", "items": {"enum": COLOURS}, "uniqueItems": True, "minItems": len(COLOURS)}
PREFIX, SUFFIX, MIDDLE, PAD = (f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad"))
CONTROLS = [
    *(f"<|{name}|>" for name in ("start", "channel", "message", "constrain", "end", "call", "python_tag")),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", PREFIX, SUFFIX, MIDDLE, PAD),
]
THINKERS = ["HuggingFaceTB-SmolLM3-3B", "Qwen3.5-4B", "openai-gpt-oss-120b"]
OTHERS = [
    "Mistral-Small-3.2-24B-Instruct-2506",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]


@pytest.fixture(scope="module")
def model():
    def make(folder):
        tokenizer = new_tokenizer(templates.QWEN, CONTROLS, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
        config = transformers.LlamaConfig(**TEXT, num_hidden_layers=1)
        return save(folder, transformers.LlamaForCausalLM, config, tokenizer)

    with tiny.exported(make) as folder:
        yield folder


@pytest.fixture(scope="module", params=THINKERS + OTHERS)
def family(request, model):
    if not (template := ROOT.parent / f"shared/templates/{request.param}.jinja").exists():
        missing("the published templates in ../shared/templates")
    with LocalService(model, "--chat-template", template) as service:
        service.thinks = request.param in THINKERS
        yield service


@pytest.fixture(scope="module")
def coder(model):
    with LocalService(model) as service:
        yield service


def ways_to_ask(service):
    thinking = [{"enable_thinking": True, "thinking_budget": 5}] * service.thinks
    return [{"temperature": 1, "seed": 0, "max_tokens": 600, **options} for options in ({}, *thinking)]


def test_a_required_call_is_read_after_any_thought(family):
    for options in ways_to_ask(family):
        reply = GrpcApi(family).ask(
            HI, True, tools=[SWITCH], tool_choice="required", parallel_tool_calls=False, **options
        )
        [(name, arguments)] = reply.calls
        assert (name, reply.text, reply.finish) == ("rooms/switch", "", "tool_calls")
        assert (type(arguments["on"]), arguments["room"] in ('the "hall"', "attic")) == (bool, True)
        assert bool(reply.thoughts[0]) == ("thinking_budget" in options)
        assert reply.reasoning_tokens < 12


def test_a_format_holds_after_any_thought(family):
    for options in ways_to_ask(family):
        reply = GrpcApi(family).ask(HI, True, response_format=json_schema(EACH_ONCE), **options)
        assert (sorted(json.loads(reply.text)), reply.finish) == (sorted(COLOURS), "stop")
        choice = {"type": "choice", "choice": COLOURS}
        assert set(GrpcApi(family).ask(HI, response_format=choice, n=8, **options).texts.values()) <= set(COLOURS)


@pytest.mark.parametrize("api_class", [GrpcApi, HttpApi])
def test_a_suffix_makes_the_prompt_that_the_model_was_trained_on(coder, api_class):
    api = api_class(coder)
    filled, spelled = api.ask("a = ", suffix="\nprint(a)"), api.ask(f"{PREFIX}a = {SUFFIX}\nprint(a){MIDDLE}")
    assert (filled.text, filled.prompt_tokens) == (spelled.text, spelled.prompt_tokens)
    assert filled.text != api.ask("a = ", suffix="\nprint(b)").text
    assert api.ask(f"a = {MIDDLE}", suffix="\nprint(a)").prompt_tokens > filled.prompt_tokens + 2  # text stays text
    ended = api.ask("a = ", suffix="\nprint(a)", logit_bias={coder.client.tokenize(PAD)[0]: 100})
    assert (ended.text, ended.finish) == ("", "stop")


def test_ollama_fills_in_the_middle(coder):
    body = {"prompt": "a = ", "suffix": "\nprint(a)", "stream": False, "options": {"temperature": 0, "num_predict": 16}}
    assert (
        coder.http.post("/api/generate", json=body).json()["response"]
        == HttpApi(coder).ask("a = ", suffix="\nprint(a)").text
    )
    assert "insert" in coder.http.post("/api/show", json={"model": "any"}).json()["capabilities"]


def test_a_suggestion_depends_on_the_text_after_the_cursor(coder):
    def suggest(suffix):
        [response] = coder.client.autocomplete([AutocompleteRequest(context="total = ", suffix=suffix)])
        return response.suggestion

    assert len({suggest(""), suggest("\nprint(total)"), suggest("\nreturn total")}) == 3
    assert suggest("\n") == suggest("")
