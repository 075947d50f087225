"""Replies that must follow a schema, a regular expression or a list of choices."""

import enum
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.support.api import HttpApi, json_schema, user
from tests.support.random_schemas import random_schema

ASK = [user("Describe a person as JSON.")]


class Mood(enum.Enum):
    HAPPY = "happy"
    SAD = "sad"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    mood: Mood


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=120)
    pet: Pet
    friend: Pet | None = None


@pytest.mark.slow
def test_a_hundred_varied_schemas(text_service):
    def ask(seed):
        options = {"temperature": 0.7, "seed": seed, "max_tokens": 250}  # up to a fifth are blanks
        return HttpApi(text_service).ask(ASK, response_format=json_schema(schemas[seed]), **options)

    schemas = list({json.dumps(schema): schema for schema in map(random_schema, range(150))}.values())[:100]
    with ThreadPoolExecutor(25) as pool:
        replies = list(pool.map(ask, range(100)))
    finished = [(schema, reply) for schema, reply in zip(schemas, replies, strict=True) if reply.finish == "stop"]
    print(f"{len(finished)} of 100 ended in stop")
    assert len(finished) >= 90
    for schema, reply in finished:
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("stream", [False, True])
def test_pydantics_nested_models_and_enums_for_several_choices(text, stream):
    options = {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 200}
    reply = text.ask(ASK, stream, response_format=json_schema(Person.model_json_schema()), **options)
    assert list(reply.finishes.values()) == ["stop"] * 3
    assert len({Person.model_validate_json(one).model_dump_json() for one in reply.texts.values()}) > 1


def test_forced_tokens_go_through_in_one_step_unless_they_must_be_scored(text_service):
    body = {"messages": ASK, "guided_choice": ["The quick brown fox jumps over the lazy dog."]}
    fast, scored = (
        text_service.http.post("/v1/chat/completions", json=body | more).json() for more in ({}, {"logprobs": True})
    )
    assert fast["usage"]["completion_tokens"] > 9
    # The rate counts the tokens after the first step's.
    assert fast["vinotap"]["tokens_per_second"] == 0 < scored["vinotap"]["tokens_per_second"]
    assert "".join(one["token"] for one in scored["choices"][0]["logprobs"]["content"]) == body["guided_choice"][0]


def test_stop_never_ends_an_answer_that_is_cut_short(text):
    schema = json_schema(Person.model_json_schema())
    assert text.ask(ASK, response_format=schema, max_tokens=3).completion_tokens == 3
    assert text.ask(ASK, response_format=schema, max_tokens=3).finish == "length"
    assert text.ask(ASK, response_format=schema, max_tokens=99, stop=["pet"]).finish == "length"
    assert text.refusal(ASK, response_format=schema, ignore_eos=True).param == "ignore_eos"


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (json_schema({"$ref": "#/$defs/Absent"}), "Absent"),
        (json_schema({"not": {"pattern": "a"}, "x-guidance": {"lenient": True}}), '"not"'),
        (json_schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json_schema({"type": "thing"}), "thing"),
        (json_schema({"$ref": "#"}), "cannot be enforced"),
        ({"type": "regex", "regex": "(a"}, "unclosed group"),
        ({"type": "regex", "regex": "a\\"}, "half an escape"),
        ({"type": "regex", "regex": "a(?=b)"}, "look-"),
        ({"type": "choice", "choice": []}, "no choices"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused_with_the_cause(text, output, words):
    refusal = text.refusal(ASK, response_format=output)
    assert refusal.status == 400
    assert words in refusal.message
