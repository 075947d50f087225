"""Spells values in llguidance's dialect of Lark."""

import json
from typing import Any

# A model that may not indent as it was trained to often closes a list at once. The bound rules out endless blanks.
_LAYOUT = {"whitespace_pattern": r"[ \t\r\n]{1,8}"}


def json_rule(schema: dict[str, Any], exact: bool) -> str:
    """Unless `exact`, keywords that cannot be enforced are ignored."""
    options = {**_LAYOUT, "lenient": not exact, "coerce_one_of": not exact}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
