"""Looks into a tool's JSON Schema. Callers write these, so any keyword may hold anything."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = "$defs", "definitions"
ANNOTATIONS = "title", "description", "default", "examples", "$comment", "$schema"

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_STEPS = 256  # references may form a circle


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def referred(reference: Any, root: Schema) -> Schema | None:
    """What a `$ref` within the same document points to."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value must match one, with references and unions at their top resolved."""
    pending, found = [schema], list[Schema]()
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        if len(pending) > _MOST_STEPS:  # they cannot all be resolved, and each may multiply
            break
        own = dict(one) if isinstance(one := pending.pop(0), dict) else {}
        if (target := referred(own.get("$ref"), root)) is not None:
            del own["$ref"]
            pending.append(target | own)
        elif isinstance(own.get("anyOf"), list):
            pending += _merged(own, own.pop("anyOf"))
        elif isinstance(branches := own.get("oneOf") or own.get("allOf"), list) and (
            own.get("oneOf") or len(branches) == 1
        ):
            # The keyword stays, with no value, to show that this alternative alone does not say what is valid.
            own["oneOf" if own.get("oneOf") else "allOf"] = None
            pending += _merged(own, branches)
        else:
            found.append(own)
    return [{}]


def _merged(common: Schema, branches: list[Any]) -> list[Schema]:
    return [common | branch if isinstance(branch, dict) else common for branch in branches[: _MOST_STEPS + 1]]


def types_of(options: list[Schema]) -> set[str]:
    """The types that the alternatives allow. Empty if one of them allows any."""
    types = set[str]()
    for one in options:
        values = [one["const"]] if "const" in one else one.get("enum")
        implied = [_TYPES.get(type(value), "null") for value in values] if isinstance(values, list) else []
        if not (own := one.get("type") or implied):
            return set()
        types.update(map(str, own if isinstance(own, list) else [own]))
    return types
