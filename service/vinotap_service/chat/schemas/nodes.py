"""A schema as the other files see it: one spelling for all drafts, with references resolved."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

TYPES = ("object", "array", "string", "number", "boolean", "null")
MAX_LEAST = 1_000_000  # characters, items or properties: more than any reply holds


class SchemaError(ValueError):
    """Its text names a keyword and its place in the caller's schema."""


class Bound(NamedTuple):
    """A lower bound. An upper bound is stored negated, so that the greater of two bounds is always the tighter."""

    value: float = -math.inf
    exclusive: bool = False

    def admits(self, number: float) -> bool:
        return number > self.value if self.exclusive else number >= self.value

    def opposite(self) -> "Bound":
        return Bound(-self.value, not self.exclusive)


@dataclass(eq=False, repr=False)
class Node:
    """One subschema. Nodes compare by identity, and may form cycles."""

    place: str = "#"  # a JSON pointer
    keywords: tuple[str, ...] = ()  # as the caller wrote them, for errors
    flaws: list[tuple[str | None, str]] = field(default_factory=list)  # what cannot be enforced, and on which type

    types: tuple[str, ...] = TYPES
    values: dict[str, frozenset[Any]] | None = None  # by type; only scalars
    least: dict[str, int] = field(default_factory=dict)  # by type: characters, items or properties
    most: dict[str, int] = field(default_factory=dict)

    integer: bool = False
    low: Bound = Bound()  # noqa: RUF009
    high: Bound = Bound()  # noqa: RUF009
    step: float | None = None

    pattern: str | None = None  # in llguidance's syntax
    format: str | None = None

    prefix: list["Node"] = field(default_factory=list)
    items: "Node | None" = None
    contains: "tuple[Node, int] | None" = None  # and how many times at least
    unique: bool = False

    properties: dict[str, "Node"] = field(default_factory=dict)
    patterns: dict[str, "Node"] = field(default_factory=dict)
    additional: "Node | None" = None
    unevaluated: "Node | None" = None
    names: "Node | None" = None
    required: tuple[str, ...] = ()

    all_of: list["Node"] = field(default_factory=list)
    bases_first: bool = False  # the properties from `all_of` are written before its own
    any_of: list[list["Node"]] = field(default_factory=list)
    one_of: list["Node"] = field(default_factory=list)
    none_of: list["Node"] = field(default_factory=list)
    # What the author meant but a validator may ignore, such as `format`, or `const` in draft 4. An answer obeys these,
    # but breaking one does not count as failing the node.
    intended: list["Node"] = field(default_factory=list)

    @cached_property
    def negation(self) -> "Node":
        return Node(self.place, ("not",), none_of=[self])


ANYTHING, NOTHING = Node(), Node(types=())


def type_of(value: Any) -> str:
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return kinds.get(type(value), "number")


def one_of_values(values: list[Any], place: str) -> Node:
    """The node of an `enum`."""
    scalars: dict[str, set[Any]] = {}
    others = []
    for value in values:
        if isinstance(value, dict):
            members = {name: one_of_values([item], place) for name, item in value.items()}
            others.append(Node(place, types=("object",), properties=members, required=(*value,), additional=NOTHING))
        elif isinstance(value, list):
            prefix, size = [one_of_values([item], place) for item in value], {"array": len(value)}
            others.append(Node(place, types=("array",), prefix=prefix, least=size, most=size))
        else:
            whole = isinstance(value, float) and value.is_integer()
            scalars.setdefault(type_of(value), set()).add(int(value) if whole else value)
    node = Node(place, types=(*scalars,), values={kind: frozenset(own) for kind, own in scalars.items()})
    return Node(place, any_of=[[node, *others]]) if others else node
