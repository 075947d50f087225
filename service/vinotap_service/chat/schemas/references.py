"""Finds what a `$ref` points to, within one document. Nothing is ever fetched."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

_DATA = {"const", "enum", "default", "examples"}
_MAPS = {"properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"}


class Located(NamedTuple):
    schema: Any
    place: str  # a JSON pointer
    base: str  # the URI that its references are relative to


class References:
    def __init__(self, root: dict[str, Any], draft: int) -> None:
        self._draft = draft
        self.root = self._enter(root, "#", "")
        self._named = {self.root.base: self.root}
        waiting = [self.root]
        while waiting:
            schema, _, base = here = waiting.pop()
            if name := self._id(schema):
                self._named.setdefault(f"{base}#{anchor}" if (anchor := name.partition("#")[2]) else base, here)
            if isinstance(anchor := schema.get("$anchor", schema.get("$dynamicAnchor")), str):
                self._named.setdefault(f"{base}#{anchor}", here)
            for key, value in schema.items():
                if key not in _DATA and isinstance(value, dict | list):
                    inner = range(len(value)) if isinstance(value, list) else value if key in _MAPS else None
                    children = [self.child(here, key)] if inner is None else [self.child(here, key, i) for i in inner]
                    waiting += [child for child in children if isinstance(child.schema, dict)]

    def child(self, parent: Located, *path: str | int) -> Located:
        schema, place, base = parent
        for key in path:
            schema, place = schema[key], f"{place}/{str(key).replace('~', '~0').replace('/', '~1')}"
        return self._enter(schema, place, base)

    def resolve(self, reference: str, base: str) -> Located:
        """Raises LookupError or ValueError if the document has no such place."""
        address, _, fragment = reference.partition("#")
        address = urljoin(base, address)
        if fragment and not fragment.startswith("/"):
            return self._named[f"{address}#{fragment}"]
        found = self._named[address]
        for step in unquote(fragment).split("/")[1:]:
            if not isinstance(found.schema, dict | list):
                raise LookupError(step)
            key = step.replace("~1", "/").replace("~0", "~")
            found = self.child(found, int(key) if isinstance(found.schema, list) else key)
        return found

    def _enter(self, schema: Any, place: str, base: str) -> Located:
        try:
            return Located(schema, place, urljoin(base, self._id(schema).partition("#")[0]))
        except ValueError:  # the id is no URI
            return Located(schema, place, base)

    def _id(self, schema: Any) -> str:
        if not isinstance(schema, dict) or ("$ref" in schema and self._draft <= 7):
            return ""
        name = schema.get("id" if self._draft <= 4 else "$id")
        return name if isinstance(name, str) else ""
