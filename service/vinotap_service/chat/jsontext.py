"""JSON that callers send inside a typed field."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from vinotap_service.errors import gist, invalid


def read_object(text: str, field: str, max_depth: int) -> dict[str, Any]:
    """Empty text reads as an empty object."""
    try:
        value = json.loads(text or "{}", parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise invalid(field, f"is not JSON: {gist(error)}") from None
    if _depth_exceeds(value, max_depth):
        raise invalid(field, f"is nested deeper than {max_depth} (--max-json-depth)")
    if not isinstance(value, dict):
        raise invalid(field, "must be a JSON object")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return dict(map_strings(value, lambda string: string.encode(errors="replace").decode()))


def map_strings(value: Any, change: Callable[[str], str], then_keys: Callable[[str], str] = str) -> Any:
    if isinstance(value, dict):
        return {then_keys(change(key)): map_strings(item, change, then_keys) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, then_keys) for item in value]
    return change(value) if isinstance(value, str) else value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON value")


def _depth_exceeds(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return any(isinstance(item, dict | list) for item in level)
