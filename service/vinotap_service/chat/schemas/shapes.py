"""A shape is one alternative of a schema: a type, and the nodes whose own keywords all apply to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from vinotap_service.chat.schemas import probes
from vinotap_service.chat.schemas.nodes import ANYTHING, NOTHING, TYPES, Bound, Node

Rule = tuple[Node, ...]  # the nodes that one value must satisfy


def rule_of(nodes: Iterable[Node | None]) -> Rule:
    rule = tuple(dict.fromkeys(node for node in nodes if node and node is not ANYTHING))
    return (NOTHING,) if NOTHING in rule else rule


@dataclass(frozen=True, slots=True)
class Shape:
    type: str
    values: frozenset[Any] | None = None  # if they are listed, then these are exactly the ones that fit the nodes
    nodes: Rule = ()
    rivals: Rule = ()  # nodes that a value must fail, and that are still to be worked in

    def under(self, node: Node) -> "Shape | None":
        """With the node's own keywords, but not its allOf, anyOf and the like. None if plainly nothing is left."""
        if self.type not in node.types:
            return None
        values, nodes = self.values, (*self.nodes, node)
        if values is not None:
            values = fitting(node, self.type, values)
        elif node.values is not None:
            values = node.values.get(self.type, frozenset())
            for one in nodes:
                values = fitting(one, self.type, values)
        return None if values == frozenset() else replace(self, values=values, nodes=nodes)

    @property
    def flaws(self) -> list[str]:
        return [flaw for node in self.nodes for kind, flaw in node.flaws if kind in (None, self.type)]

    @property
    def least(self) -> int:
        return max((node.least.get(self.type, 0) for node in self.nodes), default=0)

    @property
    def most(self) -> int | None:
        return min((node.most[self.type] for node in self.nodes if self.type in node.most), default=None)

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        nodes = self.nodes or [ANYTHING]
        return max(node.low for node in nodes), max(node.high for node in nodes)

    @property
    def text_rules(self) -> list[dict[str, str]]:
        pairs = (pair for node in self.nodes for pair in (("pattern", node.pattern), ("format", node.format)))
        return [{keyword: value} for keyword, value in dict.fromkeys(pairs) if value]

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.nodes for name in node.required))

    @property
    def listed(self) -> list[str]:
        """The names of properties, in the order that they are written in."""
        return list(dict.fromkeys([*(name for node in self.nodes for name in node.properties), *self.required]))

    @property
    def prefix_length(self) -> int:
        return max((len(node.prefix) for node in self.nodes), default=0)

    def member(self, name: str) -> Rule:
        return rule_of(child for node in self.nodes for child in members(node, name))

    def item(self, index: int) -> Rule:
        return rule_of(node.prefix[index] if index < len(node.prefix) else node.items for node in self.nodes)

    @property
    def needs(self) -> list[Rule]:
        """The rules of the properties or items that every value has."""
        if self.type == "array":
            return [self.item(index) for index in range(min(self.least, self.prefix_length + 1))]
        return [self.member(name) for name in self.required] if self.type == "object" else []

    @property
    def is_contradictory(self) -> bool:
        """Whether its sizes, bounds or patterns are certain to leave no value."""
        if self.values is not None:
            return False
        if self.type == "number":
            low, high = self.bounds
            return not (low.admits(-high.value) and high.admits(-low.value))
        least, most = self.least, self.most
        if most is not None and most < max(least, len(self.required) if self.type == "object" else 0):
            return True
        if self.type != "string" or not (rules := self.text_rules):
            return False
        sizes = {"minLength": least} | ({} if most is None else {"maxLength": most})
        return probes.is_empty({"type": "string", "allOf": rules, **sizes})


_FINITE: dict[str, frozenset[Any]] = {"boolean": frozenset([False, True]), "null": frozenset([None])}
EVERY_SHAPE = [Shape(kind, _FINITE.get(kind)) for kind in TYPES]


def members(node: Node, name: str) -> list[Node]:
    """The subschemas that a node applies to one property."""
    found = [node.properties[name]] if name in node.properties else []
    found += [child for pattern, child in node.patterns.items() if probes.matches(pattern, name)]
    return found or ([node.additional] if node.additional else [])


def fitting(node: Node, kind: str, values: frozenset[Any]) -> frozenset[Any]:
    """Those of some scalars that satisfy a node's own keywords."""
    if node.values is not None:
        values &= node.values.get(kind, frozenset())
    if kind == "string":
        return frozenset(value for value in values if _string_fits(node, value))
    return frozenset(value for value in values if kind != "number" or _number_fits(node, value))


def _string_fits(node: Node, text: str) -> bool:
    return (
        node.least.get("string", 0) <= len(text) <= node.most.get("string", math.inf)
        and not (node.pattern and not probes.matches(node.pattern, text))
        and not (node.format and probes.is_empty({"format": node.format, "const": text}))
    )


def _number_fits(node: Node, number: float) -> bool:
    return (
        node.low.admits(number)
        and node.high.admits(-number)
        and abs(number) < math.inf
        and not (node.integer and number % 1)
        and not (node.step and Fraction(str(number)) % Fraction(str(node.step)))
    )
