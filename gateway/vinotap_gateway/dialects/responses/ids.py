"""The ids of responses and items. An item's id holds its response's, so that a reference to it needs no index."""

import re
import uuid

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{32})[io][0-9]+")


def for_response() -> str:
    return f"resp_{uuid.uuid4().hex}"


def for_item(kind: str, response_id: str, place: str) -> str:
    """`place` is "i" for the input or "o" for the output, and the item's index there."""
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{place}"


def response_of(item_id: str) -> str:
    """Empty for an id that this server did not make."""
    return f"resp_{found[1]}" if (found := _ITEM.fullmatch(item_id)) else ""
