"""One library with one embedding model or cross-encoder: `run_encoder.py LIBRARY FOLDER LIMIT [rerank]`.

Each line of input is a piece of work, and each line of output its result.
Each library gets texts sorted by length in batches of 32, as sentence-transformers does it.
"""

import json
import os
import sys
import time
from pathlib import Path

sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402

BATCH = 32
library, folder, limit, scores = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), "rerank" in sys.argv[4:]


def in_batches(run):
    def whole(query, texts):
        order = np.argsort([-len(text) for text in texts])
        parts = [run(query, [texts[one] for one in order[at : at + BATCH]]) for at in range(0, len(texts), BATCH)]
        return np.concatenate(parts)[np.argsort(order)]

    return whole


def sentence_transformers():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    model = (CrossEncoder if scores else SentenceTransformer)(str(folder), device="cpu")
    return lambda query, texts: model.predict([(query, text) for text in texts]) if scores else model.encode(texts)


def onnx_runtime(is_quantized=False):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    if not (path := folder / f"tuned-{is_quantized}.onnx").exists():
        fused = optimize_model(str(folder / "model.onnx"), opt_level=0)  # norms and GELU
        fused.save_model_to_file(str(path))
        if is_quantized:
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, path, **options)
    session, tokenizer = onnxruntime.InferenceSession(path), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(limit)
    tokenizer.enable_padding(pad_id=json.loads((folder / "config.json").read_text())["pad_token_id"])

    def run(query, texts):
        batch = tokenizer.encode_batch_fast([(query, text) for text in texts] if scores else texts)
        names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {one.name: np.array([getattr(e, names[one.name]) for e in batch]) for one in session.get_inputs()}
        result = session.run(None, inputs)[0]
        return result[:, 0] if scores else np.einsum("btw,bt->bw", result, inputs["attention_mask"].astype(np.float32))

    return in_batches(run)


def genai():
    import openvino_genai

    if scores:
        ranker = openvino_genai.TextRerankPipeline(folder, "CPU", top_n=BATCH, max_length=limit)
        return in_batches(lambda query, texts: [score for _, score in sorted(ranker.rerank(query, texts))])
    kind = openvino_genai.TextEmbeddingPipeline
    embedder = kind(folder, "CPU", pooling_type=kind.PoolingType.MEAN, max_length=limit)
    return in_batches(lambda query, texts: embedder.embed_documents(texts))


results = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever a library prints
makers = {"st": sentence_transformers, "ort": onnx_runtime, "ort-int8": lambda: onnx_runtime(True), "genai": genai}
run = makers[library]()
print("{}", file=results, flush=True)
for line in sys.stdin:
    work, start = json.loads(line), time.perf_counter()
    rows = run(**work)
    print(json.dumps({"seconds": time.perf_counter() - start, "rows": rows.tolist()}), file=results, flush=True)
