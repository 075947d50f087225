"""Replaces each run of nodes that the kernels know by one node. In a Llama, that is all layers at once."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from vinotap_service.models.runtime.attention import CACHES
from vinotap_service.models.runtime.graph import new_input, nodes_of, vocabulary_projection
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.kernels.patterns import Match, Patterns, Segments
from vinotap_service.models.runtime.kernels.steps import PAGING_INPUTS, Kind, Rows, Step, Steps
from vinotap_service.models.runtime.kernels.weights import Weights, weights_of

NATIVE_CACHE = "native_cache"  # the input that holds keys and values for all native attention, as [blocks, bytes]
SAMPLE_TOKENS = 251  # a prime, which no other axis is likely to have

_PAGED = "PagedAttentionExtension"
_PAGE_HALVES = 2048

Key = tuple[int, int]  # of a node's output


def replace_products(graph: ov.Model, library: Library, vocabulary: int | None = None) -> None:
    """Gives each compressed MatMul a node of its own. `vocabulary` keeps only the logits of the first tokens."""
    last = _key(vocabulary_projection(graph).output(0)) if vocabulary else None
    for product in nodes_of(graph, "MatMul"):
        if weights := weights_of(product):
            if vocabulary and _key(product.output(0)) == last:
                weights = weights.first(vocabulary)
                _trim_bias(product, vocabulary)
            steps = Steps([Rows(weights.inputs)], [Rows(weights.outputs)])
            steps.add_linears(steps.inputs[0], [(steps.outputs[0], weights)])
            product.output(0).replace(library.node(steps, [product.input_value(0)]).output(0))
    graph.validate_nodes_and_infer_types()


def fuse(
    graph: ov.Model,
    library: Library,
    shapes: Mapping[str, tuple[int, ...]],
    tokens: int,
    context: int,
    segments: Segments | None = None,
) -> None:
    """`shapes` are those of the inputs for `tokens` tokens. They show which values have a row for each token."""
    general = {name: graph.input(name).get_partial_shape() for name in shapes}
    graph.reshape({name: ov.PartialShape(list(shape)) for name, shape in shapes.items()})
    _Fusion(graph, library, Patterns(tokens, context, segments)).apply()
    graph.reshape(general)


def _trim_bias(product: ov.Node, outputs: int) -> None:
    for reader in product.output(0).get_target_inputs():
        if reader.get_node().get_type_name() == "Add":
            bias = reader.get_node().input(1 - reader.get_index())
            bias.replace_source_output(ops.slice(bias.get_source_output(), [0], [outputs], [1], [-1]).output(0))


class _Fusion:
    def __init__(self, graph: ov.Model, library: Library, patterns: Patterns) -> None:
        self._graph, self._library, self._patterns = graph, library, patterns
        self._nodes = graph.get_ordered_ops()
        self._matches: dict[int, Match] = {}
        for node in self._nodes:
            match = patterns.match(node)
            # A view is free on either side, so it stays with its source.
            if match and (match.kind is not None or _key(match.sources[0])[0] in self._matches):
                self._matches[node.get_instance_id()] = match
        self._block_halves = 0
        self._paging: list[ov.Output] = []
        self._replacements: dict[Key, ov.Output] = {}

    def apply(self) -> None:
        live, regions = self._live_nodes(), self._regions()
        region_of = {node.get_instance_id(): index for index, region in enumerate(regions) for node in region}
        exported = {
            source[0]
            for node in live
            for source in map(_key, self._sources(node))
            if region_of.get(source[0]) != region_of.get(node.get_instance_id())
        }
        attentions = [node for region in regions for node in region if node.get_type_name() == _PAGED]
        self._share_cache(attentions)
        for region in regions:
            self._replace(region, exported)
        for parameter in [node.input_value(index).get_node() for node in attentions for index in CACHES]:
            self._graph.remove_parameter(parameter)

    def _match(self, node: ov.Node) -> Match:
        return self._matches[node.get_instance_id()]

    def _sources(self, node: ov.Node) -> list[ov.Output]:
        match = self._matches.get(node.get_instance_id())
        return [one for one in match.sources if isinstance(one, ov.Output)] if match else node.input_values()

    def _live_nodes(self) -> list[ov.Node]:
        """Without those inside a pattern."""
        needed, live = {node.get_instance_id() for node in self._graph.get_results()}, []
        for node in reversed(self._nodes):
            if node.get_instance_id() in needed:
                needed.update(_key(source)[0] for source in self._sources(node))
                live.append(node)
        return live[::-1]

    def _regions(self) -> list[list[ov.Node]]:
        """Groups the matches, each group to become one node, without making a cycle.

        A match that needs what OpenVINO computes from another match goes into a later group. A group without
        weights or attention is left to OpenVINO.
        """
        while True:
            levels, regions = dict[int, int](), defaultdict[int, list[ov.Node]](list)
            for node in self._live_nodes():
                is_native = (own := node.get_instance_id()) in self._matches
                sources = [_key(source)[0] for source in self._sources(node)]
                levels[own] = max([0, *(levels[one] + (one in self._matches and not is_native) for one in sources)])
                if is_native:
                    regions[levels[own]].append(node)
            heavy = (Kind.LINEAR, Kind.ATTENTION, Kind.SEGMENT_ATTENTION)
            light = [one for one in regions.values() if not any(self._match(node).kind in heavy for node in one)]
            if not light:
                return [regions[level] for level in sorted(regions)]
            for node in (node for region in light for node in region):
                del self._matches[node.get_instance_id()]

    def _share_cache(self, attentions: list[ov.Node]) -> None:
        for node in attentions:
            match = self._match(node)
            assert match.attention
            placed = replace(match.attention, cache_offset=self._block_halves)
            self._matches[node.get_instance_id()] = replace(match, attention=placed)
            self._block_halves += placed.block_halves
        if attentions:
            # At a stride of 16 pages, all of a head's blocks would compete for the same sets of the CPU's cache.
            self._block_halves += _PAGE_HALVES * (self._block_halves % (16 * _PAGE_HALVES) == 0)
            cache = new_input(self._graph, NATIVE_CACHE, [-1, 2 * self._block_halves], np.uint8)
            self._paging = [cache, *map(self._graph.input, PAGING_INPUTS)]

    def _replace(self, region: list[ov.Node], exported: set[int]) -> None:
        steps, inputs = self._program(region, rows := dict[Key, Rows]())
        leaving = [node.output(0) for node in region if node.get_instance_id() in exported]
        steps.outputs = list(dict.fromkeys(rows[_key(value)] for value in leaving))
        inputs = [self._replacements.get(_key(value), value) for value in inputs]
        inputs[0] = _reshaped(inputs[0], [-1, steps.inputs[0].width])
        if any(node.get_type_name() == _PAGED for node in region):
            steps.block_halves, inputs = self._block_halves, inputs + self._paging
        elif steps.index_inputs and self._patterns.segments:
            inputs.append(self._patterns.segments.begins)
        fused = self._library.node(steps, inputs)
        for value in leaving:
            shape, row = list(value.get_shape()), self._patterns.row_shape(value)
            own = fused.output(steps.outputs.index(rows[_key(value)]))
            self._replacements[_key(value)] = restored = _reshaped(own, [*shape[: -len(row) - 1], -1, *row])
            value.replace(restored)

    def _program(self, region: list[ov.Node], rows: dict[Key, Rows]) -> tuple[Steps, list[ov.Output]]:
        """Also returns the values that it reads, and fills `rows` with those of every value."""
        steps, inputs = Steps(), list[ov.Output]()
        products = defaultdict[Key, list[ov.Node]](list)  # by their input
        for node in region:
            if (match := self._match(node)).kind is Kind.LINEAR:
                products[_key(match.sources[0])].append(node)

        def new_rows(value: ov.Output) -> Rows:
            rows[_key(value)] = Rows(math.prod(self._patterns.row_shape(value)))
            return rows[_key(value)]

        def rows_of(value: ov.Output) -> Rows:
            if _key(value) not in rows:
                inputs.append(value)
                steps.inputs.append(new_rows(value))
            return rows[_key(value)]

        for node in region:
            match = self._match(node)
            operands = tuple(rows_of(one) if isinstance(one, ov.Output) else one for one in match.sources)
            first = rows_of(match.sources[0])
            if match.kind is None:
                rows[_key(node.output(0))] = first
            elif match.kind is Kind.LINEAR:
                siblings = products.pop(_key(match.sources[0]), [])
                steps.add_linears(first, [(new_rows(one.output(0)), self._weights(one)) for one in siblings])
            else:
                result = new_rows(node.output(0))
                steps.steps.append(Step(match.kind, result, operands, match.size, match.epsilon, match.attention))
        return steps, inputs

    def _weights(self, product: ov.Node) -> Weights:
        weights = self._match(product).sources[1]
        assert isinstance(weights, Weights)
        return weights


def _key(value: ov.Output) -> Key:
    return value.get_node().get_instance_id(), value.get_index()


def _reshaped(value: ov.Output, shape: list[int]) -> ov.Output:
    return ops.reshape(value, ops.constant(shape), special_zero=False).output(0)
