"""Refuses JSON that is too large in some way, before any time goes into its fields. The service checks them again."""

from typing import Any

from vinotap_gateway.errors import ApiError
from vinotap_gateway.options import GatewayOptions

MIB = 1024 * 1024
SMALL_BODY_BYTES = 64 * 1024

_OBJECT_WEIGHT = 25
_PICTURE_KEYS = ("image_url", "images")


def require_few_values(body: bytes, options: GatewayOptions) -> None:
    """Before parsing, which takes thirty times a small value's size in memory."""
    if len(body) * _OBJECT_WEIGHT <= options.max_values:
        return
    left = options.max_values
    for start in range(0, len(body), MIB):  # in slices, to stop early and to let other threads run
        for mark, weight in (b",", 1), (b"[", 1), (b"{", _OBJECT_WEIGHT):
            if body.find(mark, start, start + MIB) >= 0:  # far quicker than counting, on a picture
                left -= weight * body.count(mark, start, start + MIB)
        if left < 0:
            raise _over(f"The request has more than {options.max_values} values (--max-values).")


def require_within(data: dict[str, Any], options: GatewayOptions) -> None:
    for name, limit, flag in (
        ("messages", options.max_messages, "--max-messages"),
        ("tools", options.max_tools, "--max-tools"),
        ("stop", options.max_stop_strings, "--max-stop-strings"),
    ):
        if isinstance(entries := data.get(name), list) and len(entries) > limit:
            raise _over(f"{name} has {len(entries)} entries, and the limit is {limit} ({flag}).", name)
    if (pictures := _count_pictures(data.get("messages"))) > options.max_images:
        raise _over(
            f"messages has {pictures} pictures, and the limit is {options.max_images} (--max-images).", "messages"
        )
    text, level = 0, list[Any]([data])
    for _ in range(options.max_json_depth):
        children = [child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent)]
        text += sum(len(child) for child in children if isinstance(child, str))
        text -= sum(_picture_length(one.get(key)) for one in level if isinstance(one, dict) for key in _PICTURE_KEYS)
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            break
    else:
        raise too_deep(options)
    if text > options.max_text_mb * MIB:
        raise _over(f"The request has more than {options.max_text_mb} MiB of text (--max-text-mb).")


def too_deep(options: GatewayOptions) -> ApiError:
    return _over(f"The JSON is nested deeper than {options.max_json_depth} (--max-json-depth).")


def _count_pictures(messages: Any) -> int:
    parts = (part for message in _objects(messages) for part in _objects(message.get("content")))
    return sum(part.get("type") == "image_url" for part in parts)


def _objects(entries: Any) -> list[dict[str, Any]]:
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _picture_length(value: Any) -> int:
    sources = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return sum(len(source) for source in sources if isinstance(source, str))


def _over(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "limit_exceeded", message, param)
