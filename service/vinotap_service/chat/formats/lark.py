"""Spells values in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from vinotap_service.chat.schemas import loosened, narrowed

# A model that may not indent as it was trained to often closes a list at once. The bound rules out endless blanks.
_LAYOUT = {"whitespace_pattern": r"[ \t\r\n]{1,8}"}
_CONTROL = re.compile(r"(?<!\\)\\u00(?:[01]|7f)")  # in a name or a constant


def json_rule(schema: dict[str, Any], exact: bool) -> str:
    """What cannot be enforced raises SchemaError if `exact`, and is otherwise passed over."""
    return simple_json_rule(narrowed(schema) if exact else loosened(schema))


def simple_json_rule(simple: dict[str, Any]) -> str:
    """For a schema that `chat.schemas` has rewritten."""
    # Where an object is open, \u could pass a listed property off as an unlisted one, which may have any value.
    # Only control characters need that escape.
    is_open = any(form.get("properties") and form["additionalProperties"] is not False for form in _forms(simple))
    escapes = 'nrbtf\\"' + ("" if is_open and not _CONTROL.search(json.dumps(simple)) else "u")
    return "%json " + json.dumps({**simple, "x-guidance": {**_LAYOUT, "json_allowed_escapes": escapes}})


def _forms(simple: dict[str, Any]) -> list[dict[str, Any]]:
    return [form for rule in simple.get("$defs", {}).values() for form in rule.get("anyOf", [rule])]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
