"""Spells a shape in the few keywords that llguidance enforces exactly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, permutations
from typing import Any

from vinotap_service.chat.schemas import patterns, probes
from vinotap_service.chat.schemas.logic import Solver
from vinotap_service.chat.schemas.nodes import NOTHING, Node, SchemaError, one_of_values
from vinotap_service.chat.schemas.shapes import Rule, Shape, rule_of

_LARGEST = 2**53 - 1  # llguidance reads a number as a float
_MAX_COUNT = 2**31
_MAX_LISTED = 400  # arrays or sets of properties that are spelled out one by one
_NO_VALUE = (NOTHING,)


@dataclass(frozen=True, slots=True)
class Form:
    """A simple schema whose subschemas are still rules."""

    keywords: dict[str, Any]
    properties: dict[str, Rule] = field(default_factory=dict)
    patterns: dict[str, Rule] = field(default_factory=dict)
    prefix: list[Rule] = field(default_factory=list)
    rest: Rule | None = None  # the other properties or items; None in a scalar
    needs: list[Rule] = field(default_factory=list)  # it has a value only if these all do
    unique: bool = False  # its items, or its names, must differ, which no grammar can see to

    @property
    def children(self) -> list[Rule]:
        rest = [] if self.rest is None else [self.rest]
        return [*self.properties.values(), *self.patterns.values(), *self.prefix, *rest]


class Speller:
    """If `watched`, the engine sees to `Form.unique`."""

    def __init__(self, exact: bool, watched: bool = False) -> None:
        self.exact, self._watched = exact, watched
        self._solver = Solver(exact)
        self._spelled: dict[Rule, list[Form]] = {}

    def forms(self, rule: Rule) -> list[Form]:
        if rule not in self._spelled:
            self._spelled[rule] = self._spell(rule)
        return self._spelled[rule]

    def _spell(self, rule: Rule) -> list[Form]:
        spell = {"string": self._string, "number": self._number, "array": self._array, "object": self._object}
        shapes = self._solver.shapes(rule)
        forms = [form for shape in shapes if shape.values is None for form in spell[shape.type](shape)]
        values = _values(shapes)
        if any(isinstance(value, int | float) and abs(value) > _LARGEST for value in values):
            self._give_up(rule, "enum" if "enum" in rule[0].keywords else "const", "has a number that is too large")
            return [*forms, Form({"type": "number"}), Form({"enum": [one for one in values if isinstance(one, str)]})]
        return [*forms, Form({"enum": values})] if values else forms

    def _give_up(self, nodes: Rule, keyword: str, why: str) -> None:
        """Returns only if the keyword may be passed over."""
        if self.exact:
            place = next((node for node in nodes if keyword in node.keywords), nodes[-1]).place
            raise SchemaError(f'"{keyword}" at {place} {why}')

    def _string(self, shape: Shape) -> list[Form]:
        keywords = {"type": "string", **_sizes("Length", shape.least, shape.most)}
        if not (rules := shape.text_rules):
            return [Form(keywords)]
        if probes.scalar_complaint(whole := {**keywords, "allOf": rules}):
            self._give_up(shape.nodes, next(iter(rules[0])), "is too complex together with the string's other limits")
            return [Form(keywords)]
        return [Form(whole)]

    def _number(self, shape: Shape) -> list[Form]:
        plain: dict[str, Any] = {"type": "integer" if any(node.integer for node in shape.nodes) else "number"}
        keywords = dict(plain)
        for (value, exclusive), sign, name in zip(shape.bounds, (1, -1), ("minimum", "maximum"), strict=True):
            if value > _LARGEST:
                self._give_up(shape.nodes, name, "is too large")
            elif value > -math.inf:
                keywords[f"exclusive{name.title()}" if exclusive else name] = sign * max(value, -_LARGEST)
        bounded = dict(keywords)
        if steps := [{"multipleOf": node.step} for node in shape.nodes if node.step]:
            keywords["allOf"] = steps
        if keywords == plain or not probes.scalar_complaint(keywords):
            return [Form(keywords)]
        if probes.is_empty(keywords):
            return []
        self._give_up(shape.nodes, "multipleOf" if steps else "minimum", "has too many digits")
        return [Form(plain if probes.scalar_complaint(bounded) else bounded)]

    def _array(self, shape: Shape) -> list[Form]:
        # The items that `contains` asks for come first, after any that have schemas of their own.
        for child, count in (node.contains for node in shape.nodes if node.contains):
            if count > _MAX_LISTED:
                self._give_up(shape.nodes, "contains", "asks for too many items")
            elif count > 0:
                fits = (at for at in range(shape.prefix_length) if self._solver.shapes((*shape.item(at), child)))
                start = next(fits, shape.prefix_length)
                first = Node(prefix=[*[Node()] * start, *[child] * count], least={"array": start + count})
                shape = replace(shape, nodes=(*shape.nodes, first))
        if shape.is_contradictory:
            return []
        least, most, length = shape.least, shape.most, shape.prefix_length
        unique = any(node.unique for node in shape.nodes) and (most is None or most > 1)
        if unique and not length and (values := self._listed_values(shape.item(0))) is not None:
            most = len(values) if most is None else min(most, len(values))
            every = (list(one) for size in range(least, most + 1) for one in permutations(values, size))
            if len(arrays := list(islice(every, _MAX_LISTED + 1))) <= _MAX_LISTED:
                return [Form({"enum": arrays})] if arrays else []
        if unique and not self._watched:
            self._give_up(shape.nodes, "uniqueItems", "is supported in a tool only for a choice among up to 5 values")
        keywords = {"type": "array", **_sizes("Items", least, most)}
        prefix = [shape.item(index) for index in range(length)]
        return [Form(keywords, prefix=prefix, rest=shape.item(length), needs=shape.needs, unique=unique)]

    def _listed_values(self, rule: Rule) -> list[Any] | None:
        shapes = self._solver.shapes(rule)
        return _values(shapes) if all(shape.values is not None for shape in shapes) else None

    def _object(self, shape: Shape) -> list[Form]:
        by_pattern, rest = self._unlisted(shape) if _invites_unlisted(shape) else ({}, _NO_VALUE)
        form = Form({}, {name: shape.member(name) for name in shape.listed}, by_pattern, rest=rest)
        if names := rule_of(node.names for node in shape.nodes):
            form = self._with_names(form, shape, names)
        required = shape.required
        if shape.least <= len(required) and shape.most is None:
            return [_requiring(form, required)]
        if len(forms := list(islice(self._counted(form, shape), _MAX_LISTED + 1))) > _MAX_LISTED:
            keyword = "minProperties" if shape.most is None else "maxProperties"
            self._give_up(shape.nodes, keyword, "leaves too many sets of optional properties")
            return [_requiring(form, required)]
        return forms

    def _unlisted(self, shape: Shape) -> tuple[dict[str, Rule], Rule]:
        found = list(dict.fromkeys(pattern for node in shape.nodes for pattern in node.patterns))
        if len(found) == 1 and not {"^", "$"} & set(found[0].replace("[^", "")) and probes.matches(found[0], ""):
            return {}, rule_of(node.patterns.get(found[0], node.additional) for node in shape.nodes)  # it matches all
        if len(found) > 1 and probes.scalar_complaint({"patternProperties": dict.fromkeys(found, True)}):
            self._give_up(shape.nodes, "patternProperties", "has patterns that may match the same name")
            return {}, ()
        rules = {one: rule_of(node.patterns.get(one, node.additional) for node in shape.nodes) for one in found}
        return rules, rule_of(node.additional for node in shape.nodes)

    def _with_names(self, form: Form, shape: Shape, names: Rule) -> Form:
        """Applies `propertyNames`."""
        kinds = [one for one in self._solver.shapes(names) if one.type == "string"]
        properties = {
            name: shape.member(name) if self._solver.shapes((*names, one_of_values([name], "#"))) else _NO_VALUE
            for name in (*form.properties, *_values(kinds))
        }
        form = replace(form, properties=properties)
        if not (free := [one for one in kinds if one.values is None]):
            return replace(form, patterns={}, rest=_NO_VALUE)
        rules = free[0].text_rules
        if free[0].least or free[0].most is not None:
            rules.append({"pattern": patterns.of_length(free[0].least, free[0].most)})
        if not rules or (form.rest == _NO_VALUE and not form.patterns):
            return form
        if len(free) == len(rules) == 1 and "pattern" in rules[0] and not form.patterns:
            return replace(form, patterns={rules[0]["pattern"]: form.rest or ()}, rest=_NO_VALUE)
        self._give_up(shape.nodes, "propertyNames", "is supported only with a list of names, one pattern, or lengths")
        return form

    def _counted(self, form: Form, shape: Shape) -> Iterator[Form]:
        """Applies `minProperties` and `maxProperties`, by choosing the optional properties that are written."""
        required = shape.required
        optional = [name for name, rule in form.properties.items() if name not in required and rule != _NO_VALUE]
        need = max(shape.least - len(required), 0)
        room = None if shape.most is None else shape.most - len(required)
        unlisted = [rule for rule in (*form.patterns.values(), form.rest or ()) if self._solver.shapes(rule)]
        closed = form if room is None else replace(form, patterns={}, rest=_NO_VALUE)
        if room is None or room >= len(optional):
            for first in combinations(optional, need):  # the first ones that are written; any may follow
                passed = optional[: optional.index(first[-1])] if first else []
                yield _requiring(closed, [*required, *first], absent=passed)
        else:
            for size in range(need, room + 1):
                for chosen in combinations(optional, size):
                    yield _requiring(closed, [*required, *chosen], absent=optional)
        if not unlisted or room == 0:
            return
        if need > 1 and not self._watched:  # a grammar cannot keep a model from writing one name twice
            if len(optional) >= need:
                return
            self._give_up(shape.nodes, "minProperties", "cannot ask a tool for two or more unlisted properties")
        only_unlisted = _requiring(form, required, absent=optional)
        sizes = _sizes("Properties", len(required) + max(need, 1), shape.most)
        keywords, needs = only_unlisted.keywords | sizes, [*only_unlisted.needs, unlisted[0]]
        yield replace(only_unlisted, keywords=keywords, needs=needs, unique=need > 1)


def _invites_unlisted(shape: Shape) -> bool:
    """JSON Schema allows unlisted properties by default, but a small model would invent them without end."""
    speaks_of_them = any(node.additional or node.unevaluated or node.patterns or node.names for node in shape.nodes)
    lists_some = any(node.properties and "properties" in node.keywords for node in shape.nodes)
    return speaks_of_them or not lists_some or shape.least > len(shape.required)


def _requiring(form: Form, names: list[str], absent: list[str] | None = None) -> Form:
    properties = form.properties | {name: _NO_VALUE for name in absent or () if name not in names}
    keywords = {"type": "object", "required": names}
    return replace(form, keywords=keywords, properties=properties, needs=[properties[name] for name in names])


def _values(shapes: list[Shape]) -> list[Any]:
    typed = {(shape.type, value) for shape in shapes for value in shape.values or ()}
    return [value for _, value in sorted(typed)]


def _sizes(name: str, least: int, most: int | None) -> dict[str, int]:
    sizes = {f"min{name}": least} if least else {}
    return sizes if most is None else sizes | {f"max{name}": min(most, _MAX_COUNT)}
