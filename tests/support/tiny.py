"""Tiny models with random weights, for families whose real weights are too large for tests."""

import torch
import transformers

from tests.support import templates
from tests.support.models import TEXT_MODEL, checkpoint

# Large enough that a wrong position or a stale state moves the logits.
_SPREAD = 0.2
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT = {
    **_SIZES,
    "vocab_size": 49216,
    "max_position_embeddings": 4096,
    "initializer_range": _SPREAD,
    "eos_token_id": 2,
}


def _tokenizer(template, controls=(), words=(), **named):
    """SmolLM2's, with more tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(TEXT_MODEL), extra_special_tokens=named)
    tokenizer.add_tokens(list(controls), special_tokens=True)
    tokenizer.add_tokens(list(words))
    tokenizer.chat_template = template
    return tokenizer


def _save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model_class(config).half().save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def qwen3(folder):
    tokenizer = _tokenizer(templates.QWEN, words=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    config = transformers.Qwen3Config(**_TEXT, num_hidden_layers=2, head_dim=32)
    return _save(folder, transformers.Qwen3ForCausalLM, config, tokenizer)


def lfm2(folder):
    tokenizer = _tokenizer(templates.LFM2, controls=["<|tool_call_start|>", "<|tool_call_end|>"])
    layers = ["conv", "full_attention", "conv", "conv", "full_attention"]
    config = transformers.Lfm2Config(**_TEXT, num_hidden_layers=len(layers), layer_types=layers)
    return _save(folder, transformers.Lfm2ForCausalLM, config, tokenizer)


def gemma4(folder, both_ways=False):
    """Like the small models, with per-layer embeddings and shared keys; or like the large ones, with `both_ways`."""
    tags = [
        "<|turn>",
        "<turn|>",
        "<|think|>",
        "<|channel>",
        "<channel|>",
        "<|tool>",
        "<tool|>",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
    ]
    tags += ["<|tool_response>", "<tool_response|>"]
    tokenizer = _tokenizer(templates.GEMMA, tags, image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessorPil(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=templates.GEMMA,
    )
    large = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
    small = {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
    text = {
        **_TEXT,
        **(large if both_ways else small),
        "eos_token_id": [2, tokenizer.convert_tokens_to_ids("<turn|>")],
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 96,
        "head_dim": 32,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": _TEXT["vocab_size"],
        "final_logit_softcapping": 30.0,
    }
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config={**_SIZES, "num_hidden_layers": 1, "head_dim": 16, "position_embedding_size": 4096},
        image_token_id=tokenizer.image_token_id,
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        initializer_range=_SPREAD,
    )
    return _save(folder, transformers.Gemma4ForConditionalGeneration, config, processor)


def gemma4_both_ways(folder):
    return gemma4(folder, both_ways=True)


def llava(folder):
    tokenizer = _tokenizer(None, image_token="<image>")
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=templates.LLAVA,
    )
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT, num_hidden_layers=2),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=56, patch_size=14),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
    )
    return _save(folder, transformers.LlavaForConditionalGeneration, config, processor)
