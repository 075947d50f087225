"""Checks replies against OpenAI's published schemas, which are not part of this repository."""

import copy
import json
import os
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

from tests.support.needs import ROOT

PATH = Path(os.environ.get("OPENAI_SCHEMAS", ROOT.parent / "shared/openai/schemas.json"))


@cache
def _validator(name, streamed):
    components = copy.deepcopy(json.loads(PATH.read_text())["components"])
    # Two nulls that OpenAI sends though its schema has no room for them.
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    if streamed:
        choice["finish_reason"] = {"anyOf": [choice["finish_reason"], {"type": "null"}]}
    for field in ("token_logprobs", "top_logprobs"):
        column = choice["logprobs"]["anyOf"][0]["properties"][field]
        column["prefixItems"] = [{"anyOf": [column["items"], {"type": "null"}]}]
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})


def validate(body, name, streamed=False):
    """Does nothing without the file; test_openai_schemas_are_in_use reports that."""
    if PATH.exists():
        _validator(name, streamed).validate(body)
    return body


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
