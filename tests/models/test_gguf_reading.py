"""A GGUF file comes back as the checkpoint that it was made from, and means to us what it means to llama.cpp."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from gguf import TokenType

from tests.support import gguf_files
from tests.support.gguf_files import llama_cpp
from tests.support.models import PROSE, TEXT_MODEL, checkpoint
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.errors import StartupError
from vinotap_service.models.store.files import read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.gguf.checkpoint import write_small_files, write_weights
from vinotap_service.models.store.gguf.reader import GgufModel
from vinotap_service.models.store.gguf.tokenizer import PRE_TOKENIZERS, end_tokens, tokenizer_of

AWKWARD = (
    "I'LL pay $1234567.89, don't I?\n\n\tcamelCaseWord HTTPServer a/b://c;/\n  x  = 3²  \r\n\r\n"
    "naïve Ünïcode 你好，世界 🙂👍🏽 ١٢٣٤ ...!!\n   12 end  "  # noqa: RUF001
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
        "max_position_embeddings": 16384,
    },
    "mixtral": EXPERTS,
    "qwen2": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**EXPERTS, "head_dim": 32, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 16,
        "rope_parameters": GEMMA_ROPE,
    },
    "granite": {
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm3": {"num_hidden_layers": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


@pytest.fixture(scope="module")
def smollm():
    return transformers.AutoTokenizer.from_pretrained(checkpoint(TEXT_MODEL))


@pytest.fixture(scope="module")
def small_tokenizer(smollm):
    return smollm.train_new_from_iterator([PROSE[:5000]], 512)


def random_model(kind, vocabulary_size):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind], vocab_size=vocabulary_size)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # norms and biases start out all alike, which would hide a mix-up
        parameter.data = (parameter + 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)).half().float()
    return model


def restore(file):
    (folder := file.with_suffix("")).mkdir()
    write_small_files(model := GgufModel(file, file.name), folder)
    write_weights(model, folder)
    return folder


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_gives_the_logits_of_its_checkpoint_and_of_llama_cpp(kind, small_tokenizer, tmp_path, caplog):
    original, prompt = random_model(kind, len(small_tokenizer)), PROSE[:600]
    file = gguf_files.write(tmp_path / "model.gguf", *gguf_files.contents_of(original, small_tokenizer, np.float32))
    restored = transformers.AutoModelForCausalLM.from_pretrained(restore(file), dtype=torch.float32)
    tokens = small_tokenizer(prompt, return_tensors="pt")
    with torch.no_grad():
        expected, ours = (model(**tokens).logits[0].numpy() for model in (original, restored))
    assert expected.std() > 0.3
    assert np.abs(ours - expected).max() < 1e-3
    assert restored.config.tie_word_embeddings == original.config.tie_word_embeddings
    assert "not applied" not in caplog.text
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 512)
    llama_cpp("debug", "-m", file, "-p", prompt, *exact, "--save-logits", "--logits-output-dir", tmp_path)
    assert np.abs(np.fromfile(tmp_path / "llamacpp-model.bin", np.float32) - ours[-1]).max() < 0.02


def test_a_split_file_is_read_from_any_of_its_parts(small_tokenizer, tmp_path):
    contents = gguf_files.contents_of(random_model("qwen3", len(small_tokenizer)), small_tokenizer)
    whole = gguf_files.write(tmp_path / "whole.gguf", *contents)
    llama_cpp("gguf-split", "--split-max-tensors", 10, whole, tmp_path / "part")
    first, second, third = sorted(tmp_path.glob("part-*"))
    folders = restore(whole), restore(second)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert len({(folder / name).read_bytes() for folder in folders}) == 1
    third.unlink()
    with pytest.raises(StartupError, match=f"{third.name} of model is missing"):
        GgufModel(first, "model")
    with pytest.raises(StartupError, match="one of 3 parts; keep their names"):
        GgufModel(first.rename(tmp_path / "renamed.gguf"), "model")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "has the tensor blk.0.ffn_up.scale"),
        ({"blk.1.ffn_up.weight": None}, "without the tensor blk.1.ffn_up.weight"),
        ({"blk.1.ffn_up.weight": np.ones((64, 96), np.float32)}, "in the shape"),
        ({"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}, "RoPE scaling that is not Llama 3's"),
    ],
)
def test_no_tensor_is_dropped_or_made_up(small_tokenizer, tmp_path, change, advice):
    metadata, tensors = gguf_files.contents_of(random_model("llama", len(small_tokenizer)), small_tokenizer)
    tensors = {name: weight for name, weight in (tensors | change).items() if weight is not None}
    with pytest.raises(StartupError, match=advice):
        restore(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))


def test_smollm2_keeps_its_tokens_its_template_and_its_sampling(smollm, tmp_path, caplog):
    metadata, tensors = gguf_files.contents_of(random_model("qwen3", 512), smollm)
    metadata |= {"general.sampling.temp": 0.6, "qwen3.attention.novelty": 1, "general.license": "mit"}
    file = gguf_files.write(tmp_path / "model.gguf", metadata, tensors)
    write_small_files(GgufModel(file, "model"), tmp_path)
    folder = ModelFolder(tmp_path, "model")
    assert folder.license == "mit"
    spec = read_tokenizer(folder, tmp_path / "cache")
    ours = tokenizers.Tokenizer.from_str(spec.definition)
    text = smollm.apply_chat_template([{"role": "user", "content": AWKWARD + PROSE}], tokenize=False)
    # Not `smollm` itself: transformers 5.5 drops the rule in this file that splits off digits.
    original = tokenizers.Tokenizer.from_file(str(checkpoint(TEXT_MODEL) / "tokenizer.json"))
    np.testing.assert_array_equal(ours.encode(text).ids, original.encode(text).ids)
    assert Vocabulary(ours, len(smollm)).token_bytes == Vocabulary(smollm.backend_tokenizer, len(smollm)).token_bytes
    assert Vocabulary(ours, 0).controls == Vocabulary(smollm.backend_tokenizer, 0).controls
    assert (spec.chat_template, spec.end_tokens) == (smollm.chat_template, [0, smollm.eos_token_id])
    assert spec.special_tokens == {"bos_token": smollm.bos_token, "eos_token": smollm.eos_token}
    assert folder.generation_config["temperature"] == 0.6
    assert "not applied: attention.novelty" in caplog.text


@pytest.mark.parametrize("role", [TokenType.NORMAL, TokenType.USER_DEFINED])
def test_a_turns_end_is_known_by_its_spelling_whatever_its_type(smollm, tmp_path, role):
    metadata, tensors = gguf_files.contents_of(random_model("qwen3", 512), smollm)
    metadata["tokenizer.ggml.token_type"][2], metadata["tokenizer.ggml.eos_token_id"] = int(role), 0
    model = GgufModel(gguf_files.write(tmp_path / "model.gguf", metadata, tensors), "model")
    assert (end_tokens(model), tokenizer_of(model).encode("hi<|im_end|>").ids) == ([0, 2], [6004, 2])


def both_tokenizers(folder, metadata):
    """Ours, and a function that asks llama.cpp."""
    ids = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
    file = gguf_files.write(folder / "vocabulary.gguf", {"general.architecture": "llama", **ids, **metadata}, {})

    def theirs(text):
        (folder / "text").write_bytes(text.encode())
        return json.loads(llama_cpp("tokenize", "-m", file, "-f", folder / "text", "--ids", "--no-escape"))

    return tokenizer_of(GgufModel(file, "vocabulary")), theirs


@pytest.fixture(scope="module")
def greedy_bpe():
    """Its merges cross every boundary in AWKWARD, so any wrong split changes the tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [AWKWARD[start : start + length] for length in (2, 3, 5) for start in range(len(AWKWARD))]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=backend.pre_tokenizer.alphabet(), show_progress=False
    )
    backend.train_from_iterator(pieces, trainer)
    backend.add_tokens(["<think>"])
    return backend


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(greedy_bpe, tmp_path, pre):
    ours, theirs = both_tokenizers(tmp_path, gguf_files.byte_level_metadata(greedy_bpe, pre))
    text = f"{AWKWARD}</s> <think>{AWKWARD}"
    assert ours.encode(text).ids == theirs(text)


def test_qwen_composes_accents_as_its_checkpoint_does(greedy_bpe, tmp_path):
    ours, _ = both_tokenizers(tmp_path, gguf_files.byte_level_metadata(greedy_bpe, "qwen2"))
    merges = list(map(tuple, json.loads(greedy_bpe.to_str())["model"]["merges"]))
    original = transformers.Qwen2Tokenizer(vocab=greedy_bpe.get_vocab(), merges=merges)
    assert ours.encode(text := f"nai\u0308ve {AWKWARD}").ids == original.encode(text)


@pytest.mark.parametrize("spaced", [True, False], ids=["llama", "gemma"])
def test_sentencepiece_gives_the_tokens_of_llama_cpp(tmp_path, spaced):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([PROSE], vocab_size=900, special_tokens=[], show_progress=False)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    added = ["<think>"] if spaced else ["<think>", "  ", "   "]  # Gemma's runs of spaces are tokens of their own
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *added, *pieces]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [4] * len(added) + [1] * len(pieces),
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.add_space_prefix": spaced,
    }
    ours, theirs = both_tokenizers(tmp_path, metadata)
    text = f"{AWKWARD}{PROSE[:3000]}<think>"
    assert ours.encode(text).ids == theirs(text)
    assert Vocabulary(ours, len(tokens)).decode(ours.encode(text).ids) == f"<s>{text}"
