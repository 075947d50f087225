"""Writes a Llama checkpoint as GGUF, and has llama.cpp quantize it: write_gguf.py CHECKPOINT TARGET Q8_0|Q4_K_M."""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np


def tensors_in(path):
    """Read by hand, since numpy, and so the safetensors package without torch, has no bfloat16."""
    content = np.memmap(path, mode="r")
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    for name, entry in json.loads(content[8:data_start].tobytes()).items():
        if name != "__metadata__":
            raw = content[data_start:][slice(*entry["data_offsets"])]
            if entry["dtype"] == "BF16":
                yield name, (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
            else:
                yield name, raw.view({"F16": np.float16, "F32": np.float32}[entry["dtype"]]).reshape(entry["shape"])


def write(folder, target):
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    for add, value in {
        writer.add_context_length: config["max_position_embeddings"],
        writer.add_embedding_length: config["hidden_size"],
        writer.add_feed_forward_length: config["intermediate_size"],
        writer.add_block_count: config["num_hidden_layers"],
        writer.add_head_count: heads["q_proj"],
        writer.add_head_count_kv: heads["k_proj"],
        writer.add_layer_norm_rms_eps: config["rms_norm_eps"],
        writer.add_rope_freq_base: config.get("rope_parameters", config)["rope_theta"],
        writer.add_vocab_size: config["vocab_size"],
        writer.add_tokenizer_model: "none",  # it is given token ids
    }.items():
        add(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in tensors_in(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):  # transformers rotates a head's halves, llama.cpp its pairs
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        stored = weight.astype(np.float16 if weight.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


source, target, kind = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
wide, partial = target.with_suffix(".f16"), target.with_suffix(".partial")
write(source, wide)
options = llama.llama_model_quantize_default_params()
options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
assert llama.llama_model_quantize(bytes(wide), bytes(partial), options) == 0
wide.unlink()
partial.rename(target)
