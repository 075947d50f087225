"""Rewrites a caller's JSON Schema as a simple one that llguidance enforces exactly.

The schema is read into nodes. Its logic is worked out into shapes, which are spelled as forms and then joined.
"""

import math
from contextlib import suppress
from typing import Any

from vinotap_service.chat.schemas import probes
from vinotap_service.chat.schemas.forms import Speller
from vinotap_service.chat.schemas.nodes import SchemaError
from vinotap_service.chat.schemas.reading import read
from vinotap_service.chat.schemas.writing import Writer

_DEPTHS = (math.inf, 8, 5, 3, 2, 1)  # to which a schema that is too large is cut, in turn


def narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema whose every value satisfies the caller's. Raises SchemaError if there is none to be had."""
    return Writer(read(schema), Speller(exact=True)).schema()


def watched(schema: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """As `narrowed`, but also gives the places where it leaves `uniqueItems` to the engine."""
    writer = Writer(read(schema), Speller(exact=True, watched=True))
    return writer.schema(), writer.unique_places()


def loosened(schema: dict[str, Any]) -> dict[str, Any]:
    """As much of the schema as can be enforced. It never fails."""
    root, speller, refused = read(schema), Speller(exact=False), None
    for forgiving, depth in [(False, math.inf), *((True, depth) for depth in _DEPTHS)]:
        with suppress(SchemaError):
            simple = Writer(root, speller, forgiving, depth).schema()
            if simple != refused and not probes.complaint(simple):
                return simple
            refused = simple
    return Writer(root, speller, depth=0).schema() if root.types else {}
