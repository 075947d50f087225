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
    # With \u, a model could spell a listed property as an unlisted one, and so give it any value. Only control
    # characters need that escape.
    escapes = 'nrbtf\\"' + ("u" if _CONTROL.search(json.dumps(simple)) else "")
    return "%json " + json.dumps({**simple, "x-guidance": {**_LAYOUT, "json_allowed_escapes": escapes}})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
