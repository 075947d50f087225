"""LFM2: most layers are short convolutions, whose state is in the recurrent cache group."""

from typing import TYPE_CHECKING, Any

import numpy as np

from vinotap_service.models.families.text import TextFamily

if TYPE_CHECKING:
    import openvino as ov


class Lfm2(TextFamily):
    model_types = ("lfm2",)

    @staticmethod
    def before_export() -> None:
        from optimum.exporters.openvino import model_configs
        from transformers.models.lfm2 import modeling_lfm2

        # optimum-intel stops at transformers 5.4 because it subclasses this, which was removed. It uses little of it.
        class Lfm2HybridConvCache:
            is_compileable = False

            def __init__(self, config: Any, max_batch_size: int) -> None:
                self.layer_types = config.layer_types
                self.first_attention_layer = config.layer_types.index("full_attention")

            def get_mask_sizes(self: Any, query_length: int, layer_idx: int) -> tuple[int, int]:
                return self.get_seq_length() + query_length, 0

        modeling_lfm2.Lfm2HybridConvCache = Lfm2HybridConvCache
        model_configs.LFM2OpenVINOConfig.MAX_TRANSFORMERS_VERSION = None

    def repair_paged(self, graph: "ov.Model") -> None:
        from openvino import opset13 as ops

        # The export counts positions by itself, which is right only for one sequence at a time.
        positions = ops.convert(graph.input("position_ids"), np.float32)
        column = ops.reshape(positions, ops.constant([-1, 1, 1]), special_zero=False)
        for node in graph.get_ops():
            if node.get_type_name() == "Cos":
                while node.get_type_name() != "MatMul":
                    node = node.input_value(0).get_node()
                node.input(1).replace_source_output(column.output(0))
