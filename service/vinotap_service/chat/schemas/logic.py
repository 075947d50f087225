"""Works allOf, anyOf, oneOf and not out into a list of shapes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from vinotap_service.chat.schemas.nodes import ANYTHING, Node, SchemaError
from vinotap_service.chat.schemas.shapes import EVERY_SHAPE, Rule, Shape
from vinotap_service.chat.schemas.violations import Way, odd_violations, violations

_MAX_STEPS = 500_000
_MAX_SHAPES = 256  # of objects and arrays in one place: the parser follows them all at once
_MAX_WAYS = 16  # in which one shape may fail its rivals; further ways are left out
_PROOF_DEPTH = 4


class Solver:
    """Every value of the shapes that it gives satisfies the rule. Unless `exact`, it passes over what it cannot do."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._steps = 0
        self._solved: dict[Rule, list[Shape]] = {}
        self._possible: dict[tuple[Rule, int], bool] = {}
        self._missed: list[str] = []  # why ways to fail a rival had to be left out

    def shapes(self, rule: Rule) -> list[Shape]:
        if rule not in self._solved:
            self._solved[rule] = []  # a rule that needs itself offers no way to fail a rival
            try:
                shapes = self._meet_all(EVERY_SHAPE, rule, proving=False)
                depth = _PROOF_DEPTH if len(shapes) > 1 else 0  # an only shape stays, so an error can name its part
                possible = [shape for shape in shapes if self._may_exist(shape, depth)]
                self._solved[rule] = [one for shape in possible for one in self._finish(shape)]
            except (SchemaError, RecursionError):
                del self._solved[rule]
                raise
        return self._solved[rule]

    def _finish(self, shape: Shape) -> list[Shape]:
        if self._exact and shape.flaws:
            raise SchemaError(shape.flaws[0])
        known = len(self._missed)
        shapes = self._fail_rivals(shape)
        missed, self._missed[known:] = self._missed[known:], []
        # What is left of a string or number, such as only the empty string, would not be a natural answer.
        if missed and not (shapes and shape.type in ("object", "array")):
            if self._exact:
                raise SchemaError(missed[0])
            return [replace(shape, rivals=())]
        return shapes

    def _meet_all(self, shapes: list[Shape], nodes: Iterable[Node], proving: bool) -> list[Shape]:
        for node in nodes:
            met = [one for shape in shapes for one in self._meet(shape, node, proving)]
            shapes = self._if_few(met, shapes, node, proving)
        return shapes

    def _meet(self, shape: Shape, node: Node, proving: bool) -> list[Shape]:
        """When `proving` that no value exists, the shapes may hold too many values, but never too few."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise SchemaError(f"the schema has too many combinations to work out, at {node.place}")
        if node is ANYTHING:
            return [shape]
        if shape.type not in node.types:
            return []
        before, after = (node.all_of, []) if node.bases_first else ([], node.all_of)
        # What is required goes first of all, since it rules out most combinations of the `if`s in an allOf.
        start = replace(shape, nodes=(*shape.nodes, Node(required=node.required))) if before else shape
        shapes = [own for one in self._meet_all([start], before, proving) if (own := one.under(node))]
        shapes = self._meet_all(shapes, after, proving)
        for options in node.any_of:
            shapes = self._choose(shapes, node, [(option, ()) for option in options], proving)
        if node.one_of and shapes:
            shapes = self._choose(shapes, node, self._with_rivals(node.one_of, proving), proving)
        if proving:
            return shapes
        shapes = self._meet_all(shapes, node.intended, proving)
        if shape.type == "object" and (rest := node.unevaluated or next((n.unevaluated for n in node.intended), None)):
            shapes = [_with_unevaluated(one, one.nodes[len(shape.nodes) :], rest) for one in shapes]
        return [replace(one, rivals=(*one.rivals, *node.none_of)) for one in shapes] if node.none_of else shapes

    def _choose(self, shapes: list[Shape], node: Node, options: list[tuple[Node, Rule]], proving: bool) -> list[Shape]:
        chosen = [
            replace(one, rivals=one.rivals + rivals)
            for shape in shapes
            for option, rivals in options
            for one in self._meet(shape, option, proving)
            if len(shapes) == 1 or self._may_exist(one, depth=1)
        ]
        return self._if_few(chosen, shapes, node, proving)

    def _with_rivals(self, options: list[Node], proving: bool) -> list[tuple[Node, Rule]]:
        values = [(kind, one) for option in options for kind, own in (option.values or {}).items() for one in own]
        if proving or (all(option.values for option in options) and len(set(values)) == len(values)):
            return [(option, ()) for option in options]
        # Tools often say oneOf for anyOf. Held to the letter, their options would get odd values just to differ.
        rivals = [(at, one) for at, one in enumerate(options) if self._exact or one.keywords == ("required",)]
        return [(option, (*(one for at, one in rivals if at != index),)) for index, option in enumerate(options)]

    def _if_few(self, shapes: list[Shape], without: list[Shape], node: Node, proving: bool) -> list[Shape]:
        """The shapes, unless the node made them too many and may be passed over."""
        if sum(one.type in ("object", "array") for one in shapes) <= _MAX_SHAPES:
            return shapes
        if self._exact and not proving:
            raise SchemaError(
                f"with {quoted(node.keywords)} at {node.place}, there are over {_MAX_SHAPES} alternatives"
            )
        return without

    def _may_exist(self, shape: Shape, depth: int = _PROOF_DEPTH) -> bool:
        """False only if it is certain that the shape has no value."""
        return not shape.is_contradictory and (not depth or all(self._may_hold(one, depth - 1) for one in shape.needs))

    def _may_hold(self, rule: Rule, depth: int) -> bool:
        if (rule, depth) not in self._possible:
            self._possible[rule, depth] = True  # while it is being worked out
            with suppress(RecursionError):  # a circle of references, which `shapes` reports at its own place
                shapes = self._meet_all(EVERY_SHAPE, rule, proving=True)
                self._possible[rule, depth] = any(self._may_exist(shape, depth) for shape in shapes)
        return self._possible[rule, depth]

    def _fail_rivals(self, shape: Shape) -> list[Shape]:
        shapes = [replace(shape, rivals=())]
        for rival in dict.fromkeys(shape.rivals):
            shapes = list(islice((failing for one in shapes for failing in self._fail(one, rival)), _MAX_WAYS))
        return shapes

    def _fail(self, shape: Shape, rival: Node) -> Iterator[Shape]:
        """Parts of the shape whose values all fail the rival."""
        if not any(self._may_exist(both) for both in self._meet(shape, rival, proving=True)):
            yield shape
            return
        found = False
        for ways in (violations, odd_violations):
            for way in () if found else ways(shape, rival):
                for failing in self._fail_by(shape, rival, way):
                    found = True
                    yield failing

    def _fail_by(self, shape: Shape, rival: Node, way: Way) -> list[Shape]:
        if isinstance(way, str):
            self._missed.append(f'"oneOf", "not" or "if" needs a value that fails "{way}" at {rival.place}')
            return []
        shapes = []
        for one in self._meet(shape, way, proving=False):
            try:
                if not one.is_contradictory and all(self.shapes(rule) for rule in one.needs):
                    if self._exact and one.flaws:
                        raise SchemaError(one.flaws[0])
                    shapes += self._fail_rivals(one)
            except SchemaError as error:
                if self._steps > _MAX_STEPS:
                    raise
                self._missed.append(str(error))
        return shapes


def quoted(keywords: Iterable[str]) -> str:
    return ", ".join(f'"{keyword}"' for keyword in keywords) or "the keywords"


def _with_unevaluated(shape: Shape, evaluating: Rule, rest: Node) -> Shape:
    evaluating = (*(node for node in evaluating if node.keywords),)  # not the members of a constant
    if any(node.additional for node in evaluating):
        return shape
    names = {name: ANYTHING for node in evaluating for name in node.properties}
    patterns = {pattern: ANYTHING for node in evaluating for pattern in node.patterns}
    return replace(shape, nodes=(*shape.nodes, Node(rest.place, properties=names, patterns=patterns, additional=rest)))
