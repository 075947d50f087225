"""Writes what ONNX Runtime and OpenVINO GenAI need: `write_encoder.py CHECKPOINT TARGET PACKAGES [rerank]`."""

import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None
source, target, scores = sys.argv[1], Path(sys.argv[2]), "rerank" in sys.argv[4:]
sys.path.append(sys.argv[3])  # the peers' environment, for onnx

import openvino  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from openvino_tokenizers import convert_tokenizer  # noqa: E402

tokenizer = transformers.AutoTokenizer.from_pretrained(source)
openvino.save_model(convert_tokenizer(tokenizer, number_of_inputs=1 + scores), target / "openvino_tokenizer.xml")
kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
model = kind.from_pretrained(source, attn_implementation="eager")
sample = dict(tokenizer(["Two texts", "that differ in their length"], padding=True, return_tensors="pt"))


class Positional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, *values):
        inputs = dict(zip(sample, values, strict=True))
        if model.config.model_type == "bert":  # its own mask cannot be traced, and ONNX Runtime fuses this form
            inputs["attention_mask"] = (1.0 - inputs["attention_mask"][:, None, None, :].float()) * -10000.0
        return self.model(**inputs)[0]


axes = {name: {0: "texts", 1: "tokens"} for name in sample}
options = {"input_names": list(sample), "dynamic_axes": axes, "dynamo": False, "opset_version": 17}
torch.onnx.export(Positional().eval(), tuple(sample.values()), target / "model.onnx", **options)
