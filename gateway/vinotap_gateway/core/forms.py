"""Reads multipart forms into pydantic models and on into protobuf requests."""

from collections.abc import Callable
from typing import Any, get_origin

from fastapi import Request
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from vinotap.fairness import checkpoint
from vinotap_gateway.core.access import origin_refusal
from vinotap_gateway.core.accounts import offload
from vinotap_gateway.core.bodies import Model, Proto, require_limits, take_body, validated
from vinotap_gateway.core.context import options_of
from vinotap_gateway.core.errors import ApiError

MULTIPART = "multipart/form-data"

_MOST_PARTS = 256  # parsing a part costs far more than its bytes
_SLICE_BYTES = 64 * 1024


async def read_form(request: Request, model: type[Model], to_proto: Callable[[Model], Proto]) -> tuple[Model, Proto]:
    """As `read_task` does for JSON. The form stays in memory, where --max-buffered-mb counts it."""
    # A browser sends a form without a CORS preflight, so the page's origin is checked here.
    if refusal := origin_refusal(request.headers, options := options_of(request)):
        raise refusal
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() != MULTIPART.encode():
        raise ApiError(415, "unsupported_media_type", f"The body must be {MULTIPART}, as curl -F sends it.")
    data = await take_body(request)

    def work() -> tuple[Model, Proto]:
        message = to_proto(body := validated(_as_object(_parts(data, parameters.get(b"boundary")), model), model))
        require_limits(message, options)
        return body, message

    return await offload(work)


def _parts(data: bytes, boundary: bytes | None) -> list[Field | File]:
    parts: list[Field | File] = []
    ends: list[bool] = []

    def keep(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > _MOST_PARTS:
            raise ApiError(400, "limit_exceeded", f"The form has more than {_MOST_PARTS} fields.")

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(data)}
        parser = FormParser(MULTIPART, keep, keep, lambda: ends.append(True), boundary, config=in_memory)
        for start in range(0, len(data), _SLICE_BYTES):
            checkpoint()
            parser.write(data[start : start + _SLICE_BYTES])
        parser.finalize()
    except FormParserError as error:
        raise ApiError(400, "invalid_form", f"The body is not a valid form: {str(error)[:200]}.") from None
    if not ends:
        raise ApiError(400, "invalid_form", "The form is cut off: it lacks its closing boundary.")
    return parts


def _as_object(parts: list[Field | File], model: type[Model]) -> dict[str, Any]:
    """Clients spell a list as "name[]" and an object as "name[key]". An empty text is a form's null."""
    found: dict[str, Any] = {}
    for part in parts:
        name = (part.field_name or b"").decode(errors="replace").partition("[")[0]
        kind = field.annotation if (field := model.model_fields.get(name)) else None
        if isinstance(part, File):
            part.file_object.seek(0)
        content = part.file_object.read() if isinstance(part, File) else part.value
        if kind is bytes:
            if name in found or not isinstance(part, File):
                raise ApiError(400, "invalid_value", f"{name} must be one uploaded file, as in -F {name}=@PATH.", name)
            found[name] = content
        elif content and get_origin(kind) is list:
            found.setdefault(name, []).append(_text(content, name))
        elif content:
            found[name] = _text(content, name) if field else content.decode(errors="replace")
    return found


def _text(content: bytes, name: str) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_value", f"{name} is not UTF-8 text.", name) from None
