"""Joins the forms of all rules into one simple schema."""

import math
from collections import deque
from typing import Any

from vinotap_service.chat.schemas.forms import Form, Speller
from vinotap_service.chat.schemas.logic import quoted
from vinotap_service.chat.schemas.nodes import NOTHING, TYPES, Node, SchemaError
from vinotap_service.chat.schemas.shapes import Rule

_MAX_RULES = 20_000


class Writer:
    """Below `depth`, only types are kept. If `forgiving`, so it is too where a subschema contradicts itself."""

    def __init__(self, root: Node, speller: Speller, forgiving: bool = False, depth: float = math.inf) -> None:
        self._root, self._speller = (root,), speller
        self._all: dict[Rule, list[Form]] = {(): [Form({})]}
        waiting: deque[tuple[Rule, int]] = deque([(self._root, 0)])
        while waiting:
            rule, level = waiting.popleft()
            if rule not in self._all:
                forms = self._spell(rule) if level < depth else _types_only(rule)
                self._all[rule] = forms or (_types_only(rule) if forgiving else [])
                waiting += [(child, level + 1) for form in forms for child in form.children]
        self._forms = self._with_values()
        self._numbers = {rule: number for number, rule in enumerate(self._forms)}
        if self._root not in self._forms:
            raise SchemaError(self._why_empty())

    def schema(self) -> dict[str, Any]:
        named = {str(number): self._body(rule) for rule, number in self._numbers.items() if self._is_nested(rule)}
        return {"anyOf": [self._reference(self._root)], "$defs": named}

    def unique_places(self) -> list[dict[str, Any]]:
        """Where items or names must differ, as `engine/unique_items.py` reads them. Empty if none."""
        found: set[Rule] = set()
        while new := [
            rule
            for rule, forms in self._forms.items()
            if rule not in found and any(form.unique or not found.isdisjoint(form.children) for form in forms)
        ]:
            found.update(new)
        leading = {rule: number for number, rule in enumerate(filter(found.__contains__, self._forms))}  # root first

        def numbers(rules: list[Rule]) -> list[int]:
            return sorted({leading[rule] for rule in rules if rule in found})

        def place(forms: list[Form]) -> dict[str, Any]:
            objects = [form for form in forms if form.keywords.get("type") == "object"]
            arrays = [form for form in forms if form.keywords.get("type") == "array"]
            others = numbers([rule for form in objects for rule in (*form.patterns.values(), form.rest or ())])
            names = {
                name: None for form in objects for name, rule in form.properties.items() if others or rule in found
            }
            return {
                "unique": sorted({form.keywords["type"] for form in forms if form.unique}),
                "items": numbers([rule for form in arrays for rule in form.children]),
                "properties": {
                    name: numbers([rule for form in objects for rule in _rules_for(form, name)]) for name in names
                },
                "others": others,
            }

        return [place(self._forms[rule]) for rule in leading] if self._root in found else []

    def _spell(self, rule: Rule) -> list[Form]:
        try:
            if len(self._all) > _MAX_RULES:
                raise SchemaError(f"the schema has more than {_MAX_RULES} parts")
            return self._speller.forms(rule)
        except (SchemaError, RecursionError) as error:
            if not self._speller.exact:
                return _types_only(rule)
            if isinstance(error, SchemaError):
                raise
            raise SchemaError(f'"$ref" at or below {rule[0].place} leads in a circle, or too far') from None

    def _with_values(self) -> dict[Rule, list[Form]]:
        """Leaves out what no finite value fits, since a model that began it could never end."""
        alive: set[Rule] = set()
        known = -1
        while len(alive) > known:
            known = len(alive)
            for rule, forms in reversed(self._all.items()):
                if rule not in alive and any(alive.issuperset(form.needs) for form in forms):
                    alive.add(rule)
        return {
            rule: [form for form in forms if alive.issuperset(form.needs)]
            for rule, forms in self._all.items()
            if rule in alive
        }

    def _why_empty(self) -> str:
        trail: list[Rule] = [self._root]
        while forms := self._all[trail[-1]]:
            rule = next(rule for rule in forms[0].needs if rule not in self._forms)
            if rule in trail or rule == (NOTHING,):
                break
            trail.append(rule)
        return f"no value satisfies {quoted(trail[-1][0].keywords)} at {trail[-1][0].place}"

    def _is_nested(self, rule: Rule) -> bool:
        return any(form.rest is not None or len(form.keywords.get("enum", ())) > 4 for form in self._forms[rule])

    def _reference(self, rule: Rule) -> Any:
        if rule not in self._forms:
            return False
        return {"$ref": f"#/$defs/{self._numbers[rule]}"} if self._is_nested(rule) else self._body(rule)

    def _body(self, rule: Rule) -> dict[str, Any]:
        options = [self._write(form) for form in self._forms[rule]]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _write(self, form: Form) -> dict[str, Any]:
        if form.rest is None:
            return form.keywords
        if form.keywords["type"] == "array":
            prefix = [self._reference(rule) for rule in form.prefix]
            return {**form.keywords, "prefixItems": prefix, "items": self._reference(form.rest)}
        # llguidance applies a pattern to the listed properties too, so one is kept only if it makes a difference.
        patterns = {one: rule for one, rule in form.patterns.items() if rule in self._forms or form.rest in self._forms}
        return {
            "properties": {name: self._reference(rule) for name, rule in form.properties.items()},
            "patternProperties": {pattern: self._reference(rule) for pattern, rule in patterns.items()},
            "additionalProperties": self._reference(form.rest),
            **form.keywords,
        }


def _rules_for(form: Form, name: str) -> list[Rule]:
    return [form.properties[name]] if name in form.properties else [*form.patterns.values(), form.rest or ()]


def _types_only(rule: Rule) -> list[Form]:
    node = rule[0]
    stated = next((one for one in (node, *node.intended, *node.all_of) if one.types != TYPES), node)
    return [Form({"type": "integer" if kind == "number" and stated.integer else kind}) for kind in stated.types]
