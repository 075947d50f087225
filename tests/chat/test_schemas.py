"""What the grammar of a JSON Schema allows, forbids and refuses. `jsonschema` is the judge of validity."""

import json
import random

import numpy as np
import pytest

from tests.support.schema_walks import Walker, faults
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.hermes import HermesFormat
from vinotap_service.chat.formats.lark import json_rule
from vinotap_service.chat.grammar import CallRule
from vinotap_service.errors import RequestError

DRAFT4, DRAFT7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"


def record(*required, closed=True, **properties):
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": not closed}


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


AB = record(a=INTEGER, b=INTEGER)
ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)
# A schema, answers that a model must be able to give, and answers that it must not.
CASES = {
    "an unknown format": ({**STRING, "format": "path"}, ["/a b"], [1]),
    "a known format": ({**STRING, "format": "date"}, ["2020-01-31"], ["soon"]),
    "oneOf by a tag": (
        {
            "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
            "$defs": {name: record("kind", closed=False, kind={"const": name}, age=INTEGER) for name in ("Cat", "Dog")},
        },
        [{"kind": "Cat"}, {"kind": "Dog", "age": 3}],
        [{"kind": "Cow"}, {}],
    ),
    "oneOf by presence": (
        {**AB, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf that overlaps": ({**INTEGER, "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "oneOf of lists": ({"oneOf": [{"type": "array", "items": one} for one in (STRING, INTEGER)]}, [["a"], [1]], [[]]),
    "not a type": ({"not": STRING}, [1, None, {}], ["a"]),
    "not some strings": ({**STRING, "not": {"enum": ["no", "none", "a.b"]}}, ["", "non", "axb"], ["no", "none", "a.b"]),
    "not some numbers": ({**INTEGER, "not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
    "not both": ({**AB, "not": {"required": ["a", "b"]}}, [{}, {"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "if": (
        {
            **record("big", "n", big={"type": "boolean"}, n=INTEGER),
            "if": {"properties": {"big": {"const": True}}},
            "then": {"properties": {"n": {"minimum": 10}}},
            "else": {"properties": {"n": {"maximum": 9}}},
        },
        [{"big": True, "n": 10}, {"big": False, "n": 9}],
        [{"big": True, "n": 9}, {"big": False, "n": 10}],
    ),
    "dependencies": ({**DRAFT7, **AB, "dependencies": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "dependentRequired": ({**AB, "dependentRequired": {"b": ["a"]}}, [{"a": 1}, {"a": 1, "b": 1}], [{"b": 1}]),
    "dependentSchemas": (
        {**AB, "dependentSchemas": {"a": {"properties": {"b": {"minimum": 5}}}}},
        [{"b": 1}, {"a": 1, "b": 5}],
        [{"a": 1, "b": 1}],
    ),
    "names by pattern": ({"type": "object", "propertyNames": {"pattern": "^[a-c]+$"}}, [{"ab": 1}], [{"ax": 1}]),
    "names by list": ({"type": "object", "propertyNames": {"enum": ["x", "y"]}}, [{"x": 1, "y": 2}], [{"z": 1}]),
    "names by length": ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "counted properties": (
        {**ABC, "minProperties": 1, "maxProperties": 2},
        [{"b": 1}, {"a": 1, "c": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}],
    ),
    "at least two properties": ({**ABC, "minProperties": 2}, [{"b": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}], [{"a": 1}]),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": INTEGER}}], "properties": {"c": INTEGER}, "unevaluatedProperties": False},
        [{"a": 1, "c": 2}],
        [{"b": 1}],
    ),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"minimum": 5}}, [[5, 1]], [[], [1]]),
    "a few unique choices": (unique({"enum": ["a", "b", "c"]}), [[], ["c", "a", "b"]], [["a", "b", "a"]]),
    "many unique choices": (
        unique({"enum": ["New", "New York", *"abcdef"]}, minItems=7),
        [["New", "New York", *"fedcba"]],
        [["New", *"abcde", "New"]],
    ),
    "unique strings": (unique(STRING), [["a", "ab", 'a"', ""]], [["a", "b", "a"], ["", ""]]),
    "unique numbers": (unique({"type": "number"}), [[1, 12, 1.5]], [[1, 2, 1], [1, 1.0]]),
    "unique digits": (unique({**INTEGER, "minimum": 1, "maximum": 4}, minItems=4), [[4, 1, 3, 2]], [[1, 2, 3, 1]]),
    "unique objects": (unique(record("a", a={"type": "boolean"})), [[{"a": True}, {"a": False}]], [[{"a": True}] * 2]),
    "unique in any order": (unique({"type": "object"}), [[{"a": 1}, {"a": 2}]], [[{"a": 1, "b": 2}, {"b": 2, "a": 1}]]),
    "unique in one place": (
        record(tags=unique(STRING), words={"type": "array"}, more={"type": "array", "items": {"$ref": "#"}}),
        [{"tags": ["a"], "words": ["a", "a"], "more": [{"tags": ["a"]}, {"tags": ["a"]}]}],
        [{"more": [{"tags": ["a", "a"]}]}],
    ),
    "draft 4's bounds": ({**DRAFT4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 4's tuples": ({**DRAFT4, "items": [STRING], "additionalItems": INTEGER}, [["a", 1]], [[1], ["a", "b"]]),
    "draft 4's ids": (
        {**DRAFT4, "id": "urn:a", "items": {"$ref": "#n"}, "definitions": {"n": {"id": "#n", **INTEGER}}},
        [[1]],
        [["a"]],
    ),
    "a reference by its own address": (
        {"$id": "https://schemas.invalid/a", "items": {"$ref": "b"}, "$defs": {"b": {"$id": "b", **INTEGER}}},
        [[1]],
        [["a"]],
    ),
    "a keyword that its draft lacks": ({**DRAFT4, "const": "a"}, ["a"], ["b", 1]),
    "recursion beside other keywords": (
        record(next={"$ref": "#", "required": ["n"]}, n=INTEGER),
        [{"next": {"next": {"n": 1}, "n": 2}}],
        [{"next": {}}],
    ),
    "an optional part with no end": (
        {**record(a={"$ref": "#/$defs/a"}), "$defs": {"a": record("a", a={"$ref": "#/$defs/a"})}},
        [{}],
        [{"a": {}}],
    ),
    "JavaScript's patterns": ({**STRING, "pattern": r"^[[a-c\_]{2}\:{x}$"}, ["[_:{x}"], ["d_:{x}"]),
    "not a huge size": ({**AB, "not": {"maxProperties": 10**30, "required": ["a"]}}, [{"b": 1}], [{"a": 1}]),
    "a control character": ({"enum": ["\x1b[0m", "\n"]}, ["\x1b[0m", "\n"], [""]),
    "huge limits": (
        {"type": "array", "maxItems": 2**31, "items": {**INTEGER, "maximum": 2**64, "minimum": -1e308}},
        [[-5, 10**15]],
        [[2**65]],
    ),
    "llguidance's own options": ({**INTEGER, "x-guidance": {"whitespace_flexible": True}}, [1], ["a"]),
}


@pytest.fixture(scope="module")
def walker():
    return Walker()


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), CASES.values(), ids=CASES)
def test_a_schema_leaves_the_natural_answers_and_no_invalid_one(walker, schema, allowed, forbidden):
    grammar = walker.grammar(schema)
    for value in allowed + forbidden:
        for indent in (None, 1):
            assert walker.allows(grammar, json.dumps(value, indent=indent)) == any(value is one for one in allowed)
    guide = walker.guide(grammar)
    answers = [answer for seed in range(8) if (answer := walker.walk(guide, np.random.default_rng(seed)))]
    assert len(answers) >= 4
    assert not [fault for answer in answers for fault in faults(schema, answer)]


def test_blanks_come_at_most_eight_at_a_time(walker):
    grammar = walker.grammar(record(a={"type": "array", "items": INTEGER}))
    parts = ["{", '"a"', ":", "[", "1", ",", "2", "]", "}"]
    assert walker.allows(grammar, "\n       ".join(parts))
    for gap in range(1, len(parts)):
        assert not walker.allows(grammar, "".join(parts[:gap]) + "\n        " + "".join(parts[gap:]))


def test_an_escape_cannot_pass_a_listed_name_off_as_another(walker):
    grammar = walker.grammar(record(closed=False, a=INTEGER))
    assert walker.allows(grammar, '{"b": "text"}')
    assert not walker.allows(grammar, r'{"\u0061": "text"}')


def test_unlisted_properties_come_only_where_the_schema_asks_for_them(walker):
    listed, text = {"type": "object", "properties": {"a": INTEGER}}, '{"a": 1, "b": 2}'
    assert not walker.allows(walker.grammar(listed), text)
    for asking in (
        {"additionalProperties": True},
        {"additionalProperties": {}},
        {"properties": {}},
        {"required": ["b"]},
    ):
        assert walker.allows(walker.grammar(listed | asking), text)


def test_a_name_written_twice_does_not_count_twice(walker):
    grammar = walker.grammar({"type": "object", "minProperties": 2})
    assert walker.allows(grammar, '{"a": "a", "ab": "a"}')
    assert not walker.allows(grammar, '{"a": 1, "a": 2}')


def test_an_object_may_have_a_thousand_optional_properties(walker):
    assert walker.allows(walker.grammar(record(**{f"p{n}": INTEGER for n in range(1000)})), '{"p5": 1, "p999": 2}')


def tangle(pick, depth):
    """A schema of random keywords over few names and values, so that they often meet."""

    def inner():
        return tangle(pick, depth - 1)

    def some(options):
        return pick.sample(options, pick.randint(1, 2))

    names, values = ["a", "b", "c"], [0, 1, 2.5, "", "a", "ab", True, None, [1], {"a": 1}]
    plain = {
        "type": lambda: some(["object", "array", "string", "integer", "number", "null"]),
        "enum": lambda: some(values) + some(values),
        "const": lambda: pick.choice(values),
        "required": lambda: some(names),
        "pattern": lambda: pick.choice(["^a", "^[ab]*$", "b$"]),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 2,
        "dependentRequired": lambda: {pick.choice(names): some(names)},
        **dict.fromkeys(["minimum", "maximum", "minLength", "maxLength", "minItems"], lambda: pick.randint(0, 2)),
        **dict.fromkeys(["maxItems", "minProperties", "maxProperties"], lambda: pick.randint(0, 2)),
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()]),
        **dict.fromkeys(["not", "if", "items", "contains", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["properties", "dependencies"], lambda: {name: inner() for name in some(names)}),
        "patternProperties": lambda: {pick.choice(["^a$", "^[bc]$"]): inner()},
        "prefixItems": lambda: [inner()],
        "unevaluatedProperties": lambda: False,
        "$ref": lambda: "#/$defs/shared",
    }
    keys = some([*plain])[: 1 if depth else 2] + (some([*nested]) if depth else [])
    schema = {key: (plain | nested)[key]() for key in keys}
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


def tangled(seed):
    pick = random.Random(seed)
    root = {"type": pick.choice(["object", "object", "array", ["string", "number"]])} | tangle(pick, 2)
    return pick.choice([{}, {}, DRAFT4, DRAFT7]) | root | {"$defs": {"shared": tangle(pick, 0)}}


def test_random_answers_to_tangled_schemas_are_valid(walker):
    judged = 0
    for seed in range(200):
        schema = tangled(seed)
        json_rule(schema, exact=False)
        try:
            guide = walker.guide(walker.grammar(schema))
        except RequestError:
            continue
        for answer in filter(None, (walker.walk(guide, np.random.default_rng([seed, n]), 100) for n in range(4))):
            assert not faults(schema, answer), (seed, answer)
            judged += 1
    assert judged > 400


# A schema, and what its refusal must say.
REFUSED = [
    ({**STRING, "pattern": ZOD_EMAIL}, '"pattern" at #/properties/x cannot be used'),
    ({"$ref": "#/$defs/Absent"}, '"$ref" at #/properties/x points to #/$defs/Absent'),
    ({"$ref": "other.json"}, '"$ref" at #/properties/x points to other.json'),
    ({"$ref": "#/properties/x"}, '"$ref" at or below #/properties/x leads in a circle'),
    ({"type": "thing"}, '"type" at #/properties/x has the unknown type "thing"'),
    ({**STRING, "minLength": "3"}, '"minLength" at #/properties/x has a value of the wrong type'),
    ({**INTEGER, "minimum": 2, "maximum": 1}, 'no value satisfies "type", "minimum", "maximum" at #/properties/x'),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 'fails "type" at #/properties/x/oneOf/0'),
    ({**STRING, "not": {"pattern": "a"}}, 'fails "pattern" at #/properties/x/not'),
    ({"patternProperties": {"a": STRING, "b": INTEGER}}, '"patternProperties" at #/properties/x'),
    ({**STRING, "pattern": r"a\b"}, '"pattern" at #/properties/x cannot be used (\\b is not supported'),
    ({"type": "array", "minItems": 10**9}, '"minItems" at #/properties/x'),
    ({"unevaluatedItems": False}, '"unevaluatedItems" at #/properties/x'),
    ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(30)}}, '"dependentRequired" at #/properties/x'),
    (7, "the schema at #/properties/x must be an object"),
]


def calling(schema, strict):
    return CallRule(HermesFormat(), (Tool("send", "", json.dumps(schema), strict),), required=True, several=False)


@pytest.mark.parametrize(("part", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_what_cannot_be_enforced_is_named_or_else_passed_over(walker, part, words):
    schema = record("n", "x", n=INTEGER, x=part)
    with pytest.raises(RequestError) as as_format:
        walker.grammar(schema)
    with pytest.raises(RequestError) as as_tool:
        walker.compiler.write(None, calling(schema, strict=True))
    assert (as_format.value.field, as_tool.value.field) == ("output_format", "tools")
    assert words in str(as_format.value)
    assert words in str(as_tool.value)
    assert "send" in str(as_tool.value)

    walker.compiler.write(None, calling(schema, strict=False))
    loose = f"start: {json_rule(schema, exact=False)}"
    [x, *_] = [x for x in ("a", 1, {}, []) if walker.allows(loose, json.dumps({"n": 1, "x": x}))]
    assert not walker.allows(loose, json.dumps({"n": "one", "x": x}))


def test_only_the_keyword_that_cannot_be_enforced_is_passed_over(walker):
    loose = f"start: {json_rule({**STRING, 'format': 'email', 'pattern': ZOD_EMAIL, 'maxLength': 8}, exact=False)}"
    assert [walker.allows(loose, f'"{text}"') for text in ("a@b.cd", "nobody", "abcde@b.cd")] == [True, False, False]


def test_a_strict_tool_has_unique_items_only_from_a_short_list(walker):
    walker.compiler.write(None, calling(record(x=unique({"enum": [*"abcde"]})), strict=True))
    walker.compiler.write(None, calling(record(x=unique(STRING)), strict=False))
    with pytest.raises(RequestError, match='"uniqueItems" at #/properties/x'):
        walker.compiler.write(None, calling(record(x=unique(STRING)), strict=True))


def test_a_tool_that_is_too_large_keeps_its_upper_levels(walker):
    wide = record(**{f"p{n}": {"type": ["integer", "string", "null", "boolean"]} for n in range(500)})
    schema = record("n", n=INTEGER, deep=record(**{f"part{n}": wide for n in range(12)}))
    with pytest.raises(RequestError, match="too large"):
        walker.grammar(schema)
    loose = f"start: {json_rule(schema, exact=False)}"
    assert walker.allows(loose, '{"n": 1, "deep": {"part1": {"p1": [2]}}}')
    assert not walker.allows(loose, '{"n": 1, "deep": {"part1": 1}}')
