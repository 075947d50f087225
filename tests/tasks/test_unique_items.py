"""`uniqueItems` on a real model, which is pushed to repeat itself."""

import json

import pytest

from tests.support.api import json_schema, user

ASK = [user("Repeat this JSON list exactly: [7, 7, 7, 7, 7, 7]")]
DIGITS = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "minItems": 7, "maxItems": 9}


def test_without_the_keyword_the_model_repeats_an_item(text):
    digits = json.loads(text.ask(ASK, response_format=json_schema(DIGITS), temperature=0, max_tokens=99).text)
    assert len(set(digits)) < len(digits)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1, "seed": 1, "n": 2}, {"temperature": 0, "future_entropy": {}}]
)
def test_each_way_of_decoding_uses_up_the_values_and_then_ends(text, options):
    reply = text.ask(ASK, response_format=json_schema(DIGITS | {"uniqueItems": True}), max_tokens=99, **options)
    assert set(reply.finishes.values()) == {"stop"}
    assert all(sorted(json.loads(one)) == [1, 2, 3, 4, 5, 6, 7] for one in reply.texts.values())
