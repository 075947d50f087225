"""Whisper's decoder on the native kernels, whose paged attention serves for both kinds of attention.

That kernel is causal, and stores each row's key and value before it attends. For cross-attention, the cache is filled
with the encoder's positions, and each row poses as the last of them: it brings that position's key and value, so it
changes nothing and sees all.
"""

from collections.abc import Iterator

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.transcription import FEED_TOKENS
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.graph import (
    LOGIT_ROWS,
    Inputs,
    first_inputs,
    nodes_of,
    read_graph,
    select_logit_rows,
)
from vinotap_service.models.runtime.inference import run
from vinotap_service.models.runtime.kernels.fusion import SAMPLE_TOKENS, fuse, replace_products
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.runtime.kernels.steps import BLOCK_SIZE, PAGING_INPUTS, Attention, Kind, Rows, Step, Steps
from vinotap_service.models.speech.decoder import DECODER_GRAPH
from vinotap_service.models.speech.encoder import POSITIONS, compile_piece
from vinotap_service.models.store.folder import ModelFolder

_CROSS_BLOCKS = -(-POSITIONS // BLOCK_SIZE)


class NativeDecoder:
    def __init__(self, folder: ModelFolder, compiler: Compiler, states: ov.Tensor) -> None:
        assert compiler.kernels
        config = folder.config
        layers, heads, width = config["decoder_layers"], config["decoder_attention_heads"], config["d_model"]
        self._own_blocks = -(-config["max_target_positions"] // BLOCK_SIZE)
        # In a block, a head has its keys as [size, tokens] and then its values as [tokens, size].
        block = heads, 2, BLOCK_SIZE * width // heads
        self._own = np.zeros((layers, self._own_blocks, *block), np.float16)
        self._cross = np.zeros((layers, _CROSS_BLOCKS, *block), np.float16)
        self._last = np.zeros((layers, 2, FEED_TOKENS, width), np.float32)  # the last position's key and value

        rewiring = _Rewiring(read_graph(compiler.core, folder.path / DECODER_GRAPH), folder, compiler.kernels)
        self._projections = [compile_piece(one, compiler).create_infer_request() for one in rewiring.projections]
        self._request = compiler.compile_uncached(rewiring.decoder()).create_infer_request()
        for layer, projection in enumerate(self._projections):
            projection.set_input_tensor(states)
            projection.set_output_tensor(0, ov.Tensor(self._cross[layer], shared_memory=True))
            caches = {"own": self._own[layer], "cross": self._cross[layer]}
            self._set({f"{kind}_cache.{layer}": cache.reshape(-1).view(np.uint8) for kind, cache in caches.items()})
        self._inputs: Inputs = {}

    def attend(self) -> Iterator[None]:
        for layer, projection in enumerate(self._projections):
            run(projection)
            self._last[layer] = projection.get_output_tensor(1).data
            yield

    def feed(self, tokens: list[int], position: int) -> Floats:
        if not self._inputs or self._inputs["tokens"].size != len(tokens):
            self._inputs = self._inputs_for(len(tokens))
            self._set(self._inputs)
        self._inputs["tokens"][0] = tokens
        self._inputs["positions"][0] = range(position, position + len(tokens))
        self._inputs["own_past_lens"][0] = position
        run(self._request)
        logits: Floats = self._request.get_output_tensor(0).data[0, 0]
        return logits

    def _inputs_for(self, rows: int) -> Inputs:
        """Self-attention sees one sequence, and cross-attention one for each row."""
        each = np.arange(rows + 1)
        paging = {
            "own": ([0], [0, rows], range(self._own_blocks), [0, self._own_blocks]),
            "cross": ([POSITIONS - 1] * rows, each, range(_CROSS_BLOCKS), 0 * each),
        }
        inputs: Inputs = {name: np.zeros((1, rows), np.int64) for name in ("tokens", "positions")}
        for kind, values in paging.items():
            inputs |= {
                f"{kind}_{name}": np.array(one, np.int32) for name, one in zip(PAGING_INPUTS, values, strict=True)
            }
        for layer, (key, value) in enumerate(self._last):
            inputs |= {f"last_key.{layer}": key[:rows], f"last_value.{layer}": value[:rows]}
        return inputs | {LOGIT_ROWS: np.array([rows - 1])}

    def _set(self, inputs: Inputs) -> None:
        for name, value in inputs.items():
            self._request.set_tensor(name, ov.Tensor(value, shared_memory=True))


class _Rewiring:
    """Takes the exported graph apart. It raises on an unknown layout, which OpenVINO's kernels then serve."""

    def __init__(self, graph: ov.Model, folder: ModelFolder, library: Library) -> None:
        self._graph, self._library = graph, library
        self._heads, self._width = folder.config["decoder_attention_heads"], folder.config["d_model"]
        self._size = self._width // self._heads
        self._inputs: dict[str, ov.Node] = {}
        if self._size % 32:
            raise ValueError(f"the decoder's heads have a size of {self._size}")
        attentions = nodes_of(graph, "ScaledDotProductAttention")
        if len(attentions) != 2 * folder.config["decoder_layers"]:
            raise ValueError("the decoder's attention is not fused")
        self.projections = [self._projection(cross) for cross in attentions[1::2]]
        self._embed(folder.config["vocab_size"], folder.config["max_target_positions"])
        for layer, (own, cross) in enumerate(zip(attentions[::2], attentions[1::2], strict=True)):
            self._attend(own, "own", layer, [_rows_behind(own, index) for index in (1, 2)])
            last = [self._input(f"last_{name}.{layer}", [-1, self._width], np.float32) for name in ("key", "value")]
            self._attend(cross, "cross", layer, last)

    def decoder(self) -> ov.Model:
        graph = ov.Model([self._graph.output("logits").get_node().input_value(0)], list(self._inputs.values()))
        select_logit_rows(graph, axis=1)
        graph.validate_nodes_and_infer_types()
        fuse(graph, self._library, dict.fromkeys(("tokens", "positions"), (1, SAMPLE_TOKENS)), SAMPLE_TOKENS, context=0)
        replace_products(graph, self._library)
        return graph

    def _projection(self, attention: ov.Node) -> ov.Model:
        """From the encoder's result to one layer's cache for cross-attention, and the last key and value."""
        keys, values = (_rows_behind(attention, index) for index in (1, 2))
        halves = []
        for rows, order in ((keys, [0, 2, 3, 1]), (values, [0, 2, 1, 3])):
            padded = ops.pad(rows, [0, 0, 0], [0, -POSITIONS % BLOCK_SIZE, 0], "constant")
            blocks = ops.reshape(padded, [_CROSS_BLOCKS, BLOCK_SIZE, self._heads, self._size], False)
            halves.append(ops.reshape(ops.transpose(blocks, order), [_CROSS_BLOCKS, self._heads, 1, -1], False))
        cache = ops.convert(ops.concat(halves, 2), np.float16)
        last = ops.concat([ops.gather(rows, [POSITIONS - 1], 1) for rows in (keys, values)], 0)
        graph = ov.Model([cache, last], [self._graph.input("encoder_hidden_states").get_node()]).clone()
        graph.reshape([1, POSITIONS, self._width])
        return graph

    def _embed(self, vocabulary: int, context: int) -> None:
        """The export counts positions by the length of its own cache. Here they are an input."""
        total = nodes_of(self._graph, "MVN")[0].input_value(0)
        parts = []
        for index, (name, count) in enumerate({"tokens": vocabulary, "positions": context}.items()):
            chain = [source := total.get_node().input_value(index).get_node(), *first_inputs(source)]
            [table, *_] = (
                one for one in chain if one.get_output_partial_shape(0) == ov.PartialShape([count, self._width])
            )
            parts.append(ops.gather(table, self._input(name, [1, -1], np.int64), 0))
        total.replace(ops.add(*parts).output(0))

    def _attend(self, attention: ov.Node, kind: str, layer: int, keys_and_values: list[ov.Output]) -> None:
        scale = attention.input_value(4).get_node().get_data().item() if len(attention.inputs()) > 4 else None
        heads = Attention(self._heads, self._size, scale or self._size**-0.5)
        *operands, result = (Rows(self._width) for _ in range(4))
        step = Step(Kind.ATTENTION, result, tuple(operands), attention=heads)
        cache = self._input(f"{kind}_cache.{layer}", [-1], np.uint8)
        paging = [self._input(f"{kind}_{name}", [-1], np.int32) for name in PAGING_INPUTS]
        inputs = [_rows_behind(attention, 0), *keys_and_values, cache, *paging]
        native = self._library.node(Steps(operands, [result], [step], heads.block_halves), inputs)
        merged = attention.output(0)
        while len(merged.get_partial_shape()) == 4:  # up to where the heads are side by side again
            [reader] = merged.get_target_inputs()
            merged = reader.get_node().output(0)
        merged.replace(native.output(0))

    def _input(self, name: str, shape: list[int], kind: type) -> ov.Output:
        if name not in self._inputs:
            self._inputs[name] = ops.parameter(shape, kind, name=name)
            self._inputs[name].output(0).set_names({name})
        return self._inputs[name].output(0)


def _rows_behind(attention: ov.Node, index: int) -> ov.Output:
    """The queries, keys or values before they are split into heads and joined to the export's cache."""
    value = attention.input_value(index)
    while len(value.get_partial_shape()) == 4:
        if (kind := (node := value.get_node()).get_type_name()) not in ("Concat", "ReadValue", "Reshape", "Transpose"):
            raise ValueError(f"the decoder's attention follows a {kind}")
        value = node.input_values()[-1 if kind == "Concat" else 0]
    return value
