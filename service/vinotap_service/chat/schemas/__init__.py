"""Rewrites a caller's JSON Schema as a simple one that llguidance enforces exactly.

The schema is read into nodes. Its logic is worked out into shapes, which are spelled as forms and then joined.
"""

from contextlib import suppress
from typing import Any

from vinotap_service.chat.schemas import probes
from vinotap_service.chat.schemas.nodes import SchemaError
from vinotap_service.chat.schemas.reading import read
from vinotap_service.chat.schemas.writing import Writer

_DEPTHS = (8, 5, 3, 2, 1)  # to which a schema that is too large is cut, in turn


def narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema whose every value satisfies the caller's. Raises SchemaError if there is none to be had."""
    return Writer(read(schema), exact=True).schema()


def watched(schema: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """As `narrowed`, but also gives the places where it leaves `uniqueItems` to the engine."""
    writer = Writer(read(schema), exact=True, watched=True)
    return writer.schema(), writer.unique_places()


def loosened(schema: dict[str, Any]) -> dict[str, Any]:
    """As much of the schema as can be enforced. It never fails."""
    root = read(schema)
    attempts: list[dict[str, Any]] = [{}, {"forgiving": True}, *({"forgiving": True, "depth": n} for n in _DEPTHS)]
    for options in attempts:
        with suppress(SchemaError):
            if not probes.complaint(simple := Writer(root, exact=False, **options).schema()):
                return simple
    return Writer(root, exact=False, depth=0).schema() if root.types else {}
