"""Spells values in llguidance's dialect of Lark."""

import json
from typing import Any

# Fixed whitespace: a model cannot fill its reply with blanks, and more tokens are forced, which is faster.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any], exact: bool) -> str:
    """Unless `exact`, keywords that cannot be enforced are ignored."""
    options = {**_LAYOUT, "lenient": not exact, "coerce_one_of": not exact}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
