"""Errors in Anthropic's shape and words."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from vinotap import VinotapError
from vinotap_gateway.core.errors import ApiError, Json

# Given this code, the SDK's tool runner stops asking the server to hold its history, and sends the request again.
NO_THREADS = "thread_unsupported_request"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OVERFLOW = re.compile(r"length is (?P<context>\d+) tokens.* has (?P<more>more than )?(?P<prompt>\d+) tokens")
_FIELD = re.compile(r"messages\[\d+\]\.content\[\d+\]|tools\[\d+\]|\w+")


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _too_long(str(error)) if error.code == "context_length_exceeded" else str(error)
    details = {"details": {"error_code": error.code}} if error.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def _too_long(message: str) -> str:
    """Coding agents compact their history when they read these words, by the difference of the two numbers."""
    if not (sizes := _OVERFLOW.search(message)):
        return f"prompt is too long. {message}"
    length = f"at least {int(sizes['prompt']) + 1}" if sizes["more"] else sizes["prompt"]
    return f"prompt is too long: {length} tokens > {int(sizes['context']) - 1} maximum"  # the reply needs one token


@contextmanager
def in_callers_terms(places: Mapping[str, str]) -> Iterator[None]:
    """Renames the field that a refusal names. A system prompt and tool results shift the indexes of gRPC's messages."""
    try:
        yield
    except VinotapError as error:
        if error.field and (start := _FIELD.match(error.field)) and start[0] in places:
            rest = error.field[start.end() :].replace(".parameters", ".input_schema")
            error.message = error.message.replace(error.field, places[start[0]] + rest, 1)
        raise
