"""Varied JSON Schemas, of the kinds that people send."""

import random

_LEAVES = {
    "name": {"type": "string"},
    "city": {"type": "string", "minLength": 2, "maxLength": 20},
    "email": {"type": "string", "format": "email", "maxLength": 40},
    "born": {"type": "string", "format": "date"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "count": {"type": "integer"},
    "price": {"type": "number", "exclusiveMinimum": 0},
    "even": {"type": "integer", "multipleOf": 2, "minimum": 0, "maximum": 50},
    "active": {"type": "boolean"},
    "colour": {"enum": ["red", "green", "blå", 3, None]},
    "kind": {"const": "person"},
    "nickname": {"type": ["string", "null"]},
    "id": {"anyOf": [{"type": "integer"}, {"type": "string", "format": "uuid"}]},
    "point": {"type": "array", "prefixItems": [{"type": "number"}] * 2, "items": False, "minItems": 2},
    "address": {"$ref": "#/$defs/Address"},
}
_ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def random_schema(seed):
    schema = _object(random.Random(seed), depth=1)
    return {**schema, "$defs": {"Address": _ADDRESS}} if "$ref" in str(schema) else schema


def _object(rng, depth):
    properties = {}
    for name in rng.sample(sorted(_LEAVES), rng.randint(1, 3)):
        shape = rng.random()
        if shape < 0.15:
            # A tiny model would go on for ever in an unbounded list, as in an unbounded e-mail address.
            bounds = rng.choice([{"maxItems": 5}, {"maxItems": 3}, {"minItems": 1, "maxItems": 2}])
            properties[f"{name}s"] = {"type": "array", "items": _LEAVES[name], **bounds}
        elif shape < 0.3 and depth:
            properties["details"] = _object(rng, depth - 1)
        else:
            properties[name] = _LEAVES[name]
    closed = {"additionalProperties": False} if rng.random() < 0.5 else {}
    return {
        "type": "object",
        "properties": properties,
        "required": [p for p in properties if rng.random() < 0.8],
        **closed,
    }
