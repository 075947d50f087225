"""Each kind of output format through gRPC and HTTP, compiled by real helper processes."""

import json
import re

from tests.support.api import json_schema, user

ASK = [user("Describe a person as JSON.")]


def test_json_object_regex_and_choice(text):
    reply = text.ask([user('Say {"a": 1} as JSON.')], response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.text), dict)
    pattern = r' \d{2}/[a-c]+"é\n'.replace("+", "{1,3}")
    assert re.fullmatch(pattern, text.ask("The date:", response_format={"type": "regex", "regex": pattern}).text)
    values = ['a "b"\\', "🐢 <|im_end|>", "x\ny"]
    for value in values:
        assert text.ask(ASK, response_format={"type": "choice", "choice": [value]}).text == value
    assert text.ask(ASK, response_format={"type": "choice", "choice": values}).text in values


def test_a_schema_is_enforced_or_refused_with_the_cause(text):
    schema = json_schema({"type": "integer", "minimum": 41, "maximum": 42})
    whole, streamed = (text.ask(ASK, stream, response_format=schema) for stream in (False, True))
    assert json.loads(whole.text) == json.loads(streamed.text) in (41, 42)
    refusal = text.refusal(ASK, response_format=json_schema({"type": "string", "pattern": "(?!a)b"}))
    assert (refusal.status, "pattern" in refusal.message) == (400, True)
