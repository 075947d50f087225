"""Rewrites a tool's schema for a template that would show only a part of it. Only the prompt gets the result."""

import json
from collections.abc import Callable
from typing import Any, Literal

from vinotap_service.chat.formats.parameters import DEFINITIONS, Schema, properties_of, referred, types_of

# "flat" has no references and no unions, and says in each description what such templates skip.
# "spelled out" also repeats each nested parameter in its description, as JSON.
SchemaStyle = Literal["as written", "flat", "spelled out"]

_SKIPPED = {"title", "$schema", "$id", "$comment", *DEFINITIONS}
_TYPES = "string", "integer", "number", "boolean", "array", "object"
_REPEATED_NODES = 2000  # references to references can make a schema grow without end


def restyled(schema: Schema, style: SchemaStyle, disguise: Callable[[str], str], any_type: str) -> Schema:
    """`any_type` is the type that is given to a schema without one."""
    if style == "as written":
        return schema
    flat = _Flattener(schema, disguise, any_type).flatten(schema, ("#",)) | {"type": "object"}
    for parameter in properties_of(flat).values() if style == "spelled out" else ():
        if nested := {key: parameter[key] for key in ("properties", "required", "items") if parameter.get(key)}:
            _describe(parameter, nested)
    return flat


class _Flattener:
    def __init__(self, root: Schema, disguise: Callable[[str], str], any_type: str) -> None:
        self._root, self._disguise, self._any_type = root, disguise, any_type
        self._nodes, self._shown = 0, {"#"}

    def flatten(self, schema: Any, around: tuple[str, ...]) -> Schema:
        """`around` has the references that are being inlined."""
        self._nodes += 1
        own = {key: value for key, value in schema.items() if key not in _SKIPPED} if isinstance(schema, dict) else {}
        if (target := referred(reference := own.get("$ref", ""), self._root)) is not None:
            del own["$ref"]
            if reference in around or (reference in self._shown and self._nodes > _REPEATED_NODES):
                return self.flatten({"type": target.get("type"), **own, "same as": reference.split("/")[-1]}, around)
            self._shown.add(reference)
            return self.flatten(_merged(target, own), (*around, reference))
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(own.get(key), list) and own[key]:
                return self._flatten_union(own.pop(key), key, own, around)
        if "const" in own:
            own["enum"] = [own.pop("const")]
        types = sorted(types_of([own]) - {"null"}) or ["object" if "properties" in own else self._any_type]
        if types[0] not in (*_TYPES, self._any_type):  # such as Python's "str"; it goes into the description
            types.insert(0, self._any_type)
        flat: Schema = {"type": types[0], "description": str(own.pop("description", ""))}
        flat |= {"nullable": True} if own.pop("nullable", False) or "null" in types_of([own]) else {}
        own.pop("type", None)
        own |= {"or": types[1:]} if types[1:] else {}
        if types[0] == "string" and isinstance(own.get("enum"), list):
            flat["enum"] = own.pop("enum")
        elif types[0] == "array" and isinstance(own.get("items"), dict):
            flat["items"] = self.flatten(own.pop("items"), around)
        elif types[0] == "object":
            # Gemma 4's template skips parameters that have the name of a keyword.
            named = {self._disguise(key): self.flatten(one, around) for key, one in properties_of(own).items()}
            required = own.pop("required") if isinstance(own.get("required"), list) else []
            flat |= {"properties": named, "required": [self._disguise(str(key)) for key in required]}
            own = {key: one for key, one in own.items() if key != "properties" and one is not False}
        _describe(flat, {key: self._inlined(value) for key, value in own.items()})
        return flat

    def _flatten_union(self, branches: list[Any], key: str, rest: Schema, around: tuple[str, ...]) -> Schema:
        """Takes the first branch's shape, and describes the others."""
        first, *others = [one for one in branches if one != {"type": "null"}] or branches
        rest |= {"nullable": True} if {"type": "null"} in branches else {}
        flat = self.flatten(_merged(first if isinstance(first, dict) else {}, rest), around)
        if others:
            _describe(flat, {"and" if key == "allOf" else "or": self._inlined(others)})
        return flat

    def _inlined(self, value: Any) -> Any:
        """For a description: each definition is spelled out once. Nothing is flattened, or JSON would nest in JSON."""
        if isinstance(value, list):
            return list(map(self._inlined, value))
        if not isinstance(value, dict):
            return value
        own = dict(value)
        if (target := referred(reference := own.get("$ref", ""), self._root)) is not None:
            name = own.pop("$ref").split("/")[-1]
            own = {"same as": name, **own} if reference in self._shown else {"title": name, **target, **own}
            self._shown.add(reference)
        return {key: self._inlined(one) for key, one in own.items()}


def _merged(inner: Schema, outer: Schema) -> Schema:
    descriptions = dict.fromkeys(str(one["description"]) for one in (outer, inner) if one.get("description"))
    both = {"properties": properties_of(inner) | properties_of(outer)} if "properties" in outer else {}
    return inner | outer | both | {"description": " ".join(descriptions)}


def _describe(flat: Schema, facts: Schema) -> None:
    if facts:
        flat["description"] = f"{flat['description']} {json.dumps(facts, ensure_ascii=False)}".strip()
