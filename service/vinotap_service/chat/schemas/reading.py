"""Reads a schema of any draft into nodes."""

import json
import math
import re
from typing import Any

from vinotap_service.chat.schemas import patterns, probes
from vinotap_service.chat.schemas.nodes import ANYTHING, MAX_LEAST, NOTHING, TYPES, Bound, Node, one_of_values
from vinotap_service.chat.schemas.references import Located, References

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
_LATEST = 2020
# The keywords that are read: each one's Python type, and the JSON type that it constrains.
_KEYWORDS: dict[str, tuple[Any, str | None]] = {
    **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef"], (str, None)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum"], (list, None)),
    **dict.fromkeys(["const", "not", "if", "extends", "disallow"], (object, None)),
    "type": (str | list, None),
    **{f"{end}{size}": (int | float, kind) for end in ("min", "max") for size, kind in _SIZES.items()},
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], (int | float, "number")),
    **dict.fromkeys(["multipleOf", "divisibleBy"], (int | float, "number")),
    **dict.fromkeys(["pattern", "format"], (str, "string")),
    **dict.fromkeys(["items", "contains", "maxContains", "unevaluatedItems"], (object, "array")),
    "prefixItems": (list, "array"),
    "uniqueItems": (bool, "array"),
    **dict.fromkeys(["properties", "patternProperties"], (dict, "object")),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], (dict, "object")),
    **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "propertyNames"], (object, "object")),
    "required": (list | bool, "object"),
}
# The first and last draft of each keyword that not all drafts have.
_DRAFTS = {
    **dict.fromkeys(["extends", "disallow", "divisibleBy"], (3, 3)),
    **dict.fromkeys(["const", "contains", "propertyNames"], (6, _LATEST)),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "unevaluatedProperties"], (2019, _LATEST)),
    "if": (7, _LATEST),
    "dependencies": (3, 7),
    "prefixItems": (2020, _LATEST),
    "format": (0, 0),  # no draft obliges a validator to check it
}


class _UnreadableError(Exception):
    """Its text goes on from the keyword's name and place."""


def read(schema: dict[str, Any]) -> Node:
    """Never fails: what is malformed or cannot be enforced becomes a flaw of its node."""
    return _Reader(schema).read()


class _Reader:
    def __init__(self, root: dict[str, Any]) -> None:
        draft = re.search(r"json-schema\.org/draft[-/]0?(\d+)", str(root.get("$schema")))
        self._draft = int(draft[1]) if draft else _LATEST
        self._references = References(root, self._draft)
        self._has_unevaluated = '"unevaluatedProperties"' in json.dumps(root)
        self._nodes: dict[str, Node] = {}
        self._waiting: list[tuple[Node, Located]] = []

    def read(self) -> Node:
        root = self._node(self._references.root)
        while self._waiting:
            self._fill(*self._waiting.pop())
        return root

    def _node(self, parent: Located, *path: str | int) -> Node:
        here = self._references.child(parent, *path) if path else parent
        if isinstance(here.schema, bool):
            return ANYTHING if here.schema else NOTHING
        if not isinstance(here.schema, dict):
            return Node(here.place, flaws=[(None, f"the schema at {here.place} must be an object or a boolean")])
        if not (keywords := tuple(key for key in here.schema if key in _KEYWORDS)):
            return ANYTHING
        if here.place not in self._nodes:
            self._nodes[here.place] = Node(here.place, keywords)
            self._waiting.append((self._nodes[here.place], here))
        return self._nodes[here.place]

    def _fill(self, node: Node, here: Located) -> None:
        intended = Node(node.place, node.keywords)
        for key in node.keywords:
            first, last = _DRAFTS.get(key, (0, _LATEST))
            if last == 3 != self._draft and key != "divisibleBy":
                continue
            overridden = self._draft <= 7 and "$ref" in here.schema and key != "$ref"
            target = node if first <= self._draft <= last and not overridden else intended
            if target is intended:
                node.intended = [intended]
            expected, constrained = _KEYWORDS[key]
            try:
                if not isinstance(here.schema[key], expected):
                    raise _UnreadableError("has a value of the wrong type")
                read_keyword = {None: self._any, "array": self._array, "object": self._object}.get(constrained, _scalar)
                (_size if key[3:] in _SIZES else read_keyword)(target, key, here)
            except _UnreadableError as error:
                target.flaws.append((constrained, f'"{key}" at {node.place} {error}'))

    def _any(self, node: Node, key: str, here: Located) -> None:
        value = here.schema[key]
        if key == "$ref":
            try:
                node.all_of.append(self._node(self._references.resolve(value, here.base)))
            except (LookupError, ValueError):
                raise _UnreadableError(f"points to {value[:200]}, which is not in this schema") from None
        elif key == "type":
            names = [value] if isinstance(value, str) else value
            if unknown := [name for name in names if name not in (*TYPES, "integer")]:
                raise _UnreadableError(f"has the unknown type {json.dumps(unknown[0])[:80]}")
            node.integer = "integer" in names and "number" not in names
            node.types = tuple(kind for kind in TYPES if kind in names or (kind == "number" and node.integer))
        elif key in ("const", "enum"):
            listed = one_of_values([value] if key == "const" else value, node.place)
            if listed.values and not node.values:
                node.values = listed.values
            else:
                node.all_of.append(listed)
        elif key == "not":
            node.none_of.append(self._node(here, key))
        elif key == "if":
            test = self._node(here, key)
            then, otherwise = (self._node(here, one) if one in here.schema else ANYTHING for one in ("then", "else"))
            cases = [test, then], [test.negation, otherwise]
            node.any_of.append([Node(node.place, (key,), all_of=case) for case in cases])
        elif key == "allOf":
            node.all_of += self._each(here, key)
        elif key == "anyOf":
            node.any_of.append(self._each(here, key))
        elif key == "oneOf":
            node.one_of = self._each(here, key) or [NOTHING]
        else:
            raise _UnreadableError("is not supported")
        node.bases_first |= key in ("$ref", "allOf") and not node.properties

    def _array(self, node: Node, key: str, here: Located) -> None:
        schema = here.schema
        if key == "uniqueItems":
            node.unique = schema[key]
        elif key == "prefixItems" or (key == "items" and isinstance(schema[key], list)):
            node.prefix = self._each(here, key)
            if key == "items" and "additionalItems" in schema:
                node.items = self._node(here, "additionalItems")
        elif key == "items":
            node.items = self._node(here, key)
        elif key == "contains":
            count = schema.get("minContains") if self._draft >= 2019 else None
            node.contains = self._node(here, key), count if isinstance(count, int) else 1
        elif key == "unevaluatedItems" or "contains" in schema:
            raise _UnreadableError("is not supported")

    def _object(self, node: Node, key: str, here: Located) -> None:
        value = here.schema[key]
        if key == "properties":
            node.properties = {name: self._node(here, key, name) for name in value}
            # Draft 3 marks the property itself, and many schemas of later drafts still do.
            if marked := [name for name, own in value.items() if isinstance(own, dict) and own.get("required") is True]:
                node.required += (*marked,)
        elif key == "patternProperties":
            for pattern in value:
                try:
                    node.patterns[_pattern(pattern)] = self._node(here, key, pattern)
                except _UnreadableError as error:
                    node.flaws.append(("object", f'"{key}" at {node.place} {error}'))
                    node.patterns, node.additional = {}, ANYTHING  # or its keys would count as additional
                    return
        elif key == "required":
            node.required += () if isinstance(value, bool) else _names(value)
        elif key == "additionalProperties":
            node.additional = node.additional or self._node(here, key)
        elif key == "unevaluatedProperties":
            node.unevaluated = self._node(here, key)
        elif key == "propertyNames":
            node.names = self._node(here, key)
        else:
            for name, needs in value.items():
                present = Node(node.place, (key,), types=("object",), required=(name,))
                if isinstance(needs, list | str):
                    present.required += _names([needs] if isinstance(needs, str) else needs)
                elif key == "dependencies" and self._has_unevaluated:  # which must not count its properties as listed
                    present.none_of.append(self._node(here, key, name).negation)
                else:
                    present.all_of.append(self._node(here, key, name))
                node.any_of.append([Node(node.place, (key,), properties={name: NOTHING}), present])

    def _each(self, here: Located, key: str) -> list[Node]:
        return [self._node(here, key, index) for index in range(len(here.schema[key]))]


def _size(node: Node, key: str, here: Located) -> None:
    if (value := here.schema[key]) < 0 or value % 1 != 0:
        raise _UnreadableError("must be a whole number, and not negative")
    if key.startswith("min") and value > MAX_LEAST:
        raise _UnreadableError(f"is above {MAX_LEAST}")
    (node.least if key.startswith("min") else node.most)[_SIZES[key[3:]]] = int(value)


def _scalar(node: Node, key: str, here: Located) -> None:
    value = here.schema[key]
    if key == "pattern":
        node.pattern = _pattern(value)
    elif key == "format":
        node.format = value if value in _FORMATS else None
    elif key in ("multipleOf", "divisibleBy"):
        if not 0 < value < math.inf:
            raise _UnreadableError("must be above zero")
        node.step = value
    elif not isinstance(value, bool):  # in draft 4, exclusiveMinimum is a flag beside minimum
        exclusive = key.startswith("exclusive") or here.schema.get(f"exclusive{key.title()}") is True
        if key.endswith("inimum"):
            node.low = max(node.low, Bound(value, exclusive))
        else:
            node.high = max(node.high, Bound(-value, exclusive))


def _pattern(pattern: str) -> str:
    translated = patterns.translate(pattern)
    probe = {"type": "string", "pattern": translated}
    if (why := probes.scalar_complaint(probe)) and not probes.is_empty(probe):
        raise _UnreadableError(f"cannot be used ({why})")
    return translated


def _names(names: list[Any]) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise _UnreadableError("must list strings")
    return (*names,)
