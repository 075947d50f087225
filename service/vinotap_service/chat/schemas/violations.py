"""The ways in which a value can fail a node, for `not`, `oneOf` and `else`."""

from collections.abc import Iterator
from itertools import pairwise

from vinotap_service.chat.schemas import patterns
from vinotap_service.chat.schemas.nodes import ANYTHING, MAX_LEAST, NOTHING, Bound, Node
from vinotap_service.chat.schemas.shapes import Shape, fitting, members

Way = Node | str  # a node that only failing values satisfy, or a keyword whose failure no grammar can demand


def violations(shape: Shape, node: Node) -> Iterator[Way]:
    """For a shape of a type that the node allows. Not every failing value is covered."""
    if shape.values is not None:
        yield Node(values={shape.type: shape.values - fitting(node, shape.type, shape.values)})
    else:
        if least := node.least.get(shape.type):
            yield Node(node.place, most={shape.type: least - 1})
        if node.most.get(shape.type, MAX_LEAST) < MAX_LEAST:
            yield Node(node.place, least={shape.type: node.most[shape.type] + 1})
        yield from {"string": _string, "number": _number, "array": _array, "object": _object}[shape.type](shape, node)
    if any(kind in (None, shape.type) for kind, _ in node.flaws):
        yield ", ".join(node.keywords)
    yield from (part.negation for part in node.all_of)
    yield from (Node(none_of=options) for options in (*node.any_of, node.one_of) if options)
    yield from node.none_of


def odd_violations(shape: Shape, node: Node) -> Iterator[Way]:
    """The last resort: to add a property that only the node lists, with a value that it forbids."""
    listed = set(shape.listed)
    for name, child in node.properties.items() if shape.type == "object" else ():
        if name not in listed and child is not ANYTHING:
            yield Node(required=(name,), properties={name: child.negation})


def _string(shape: Shape, node: Node) -> Iterator[Way]:
    if node.values is not None:
        yield Node(node.place, pattern=patterns.other_than(node.values["string"]))
    elif node.pattern and {"pattern": node.pattern} not in shape.text_rules:
        yield "pattern"
    if any(one.format for one in node.intended):
        yield "format"


def _number(shape: Shape, node: Node) -> Iterator[Way]:
    if node.values is not None:
        for below, above in pairwise([Bound().value, *sorted(node.values["number"]), -Bound().value]):
            yield Node(node.place, low=Bound(below, True), high=Bound(-above, True))
        return
    if node.low != Bound():
        yield Node(node.place, high=node.low.opposite())
    if node.high != Bound():
        yield Node(node.place, low=node.high.opposite())
    if node.integer and not any(one.integer for one in shape.nodes):
        yield "type"
    if node.step and all(one.step != node.step for one in shape.nodes):
        yield "multipleOf"


def _array(shape: Shape, node: Node) -> Iterator[Way]:
    for index, child in enumerate([*node.prefix, node.items or ANYTHING]):
        if child is not ANYTHING:
            yield Node(least={"array": index + 1}, prefix=[*[ANYTHING] * index, child.negation])
    if node.contains and node.contains[1]:
        yield Node(items=node.contains[0].negation)
    if node.unique and not any(one.unique for one in shape.nodes):
        yield "uniqueItems"


def _object(shape: Shape, node: Node) -> Iterator[Way]:
    for name in node.required:
        yield Node(properties={name: NOTHING})
    for name in shape.listed:
        for child in members(node, name):
            if child is not ANYTHING and child not in shape.member(name):
                yield Node(required=(name,), properties={name: child.negation})
    if node not in shape.nodes and any(one.patterns for one in shape.nodes) and (node.patterns or node.additional):
        yield "patternProperties" if node.patterns else "additionalProperties"
    if node.names or node.unevaluated:
        yield "propertyNames" if node.names else "unevaluatedProperties"
