"""Tiny embedding models and cross-encoders, saved by sentence-transformers itself."""

import transformers
from huggingface_hub import snapshot_download

from tests.support.encoders import MINILM
from tests.support.tiny.parts import SPREAD, TEXT, new_tokenizer, save, uneven

LIMIT = 200
PROMPTS = {"query": "Find what answers this: ", "document": "passage: "}
_XLM_R = "FacebookAI/xlm-roberta-base"
# A head has 32 values, as the native kernels need.
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
_SIZES |= {"initializer_range": SPREAD}


def _transformer(folder, kind, model_type, vocabulary, **settings):
    files = snapshot_download(vocabulary, allow_patterns=["config.json", "token*.json"], ignore_patterns="*/*")
    tokenizer = transformers.AutoTokenizer.from_pretrained(files, model_max_length=LIMIT)
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return save(folder, uneven(kind.from_config), transformers.AutoConfig.for_model(model_type, **settings), tokenizer)


def _embedder(folder, pooling, *, dense=False, normalize=False, include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(folder), max_seq_length=LIMIT)
    pool = modules.Pooling(64, pooling, include_prompt=include_prompt)
    after = [modules.Dense(pool.get_embedding_dimension(), 24)] * dense + [modules.Normalize()] * normalize
    SentenceTransformer(modules=[first, pool, *after], device="cpu", **options).save(str(folder), None, False)
    return folder


def xlm_roberta(folder):
    _transformer(folder, transformers.AutoModel, "xlm-roberta", _XLM_R, **_SIZES, type_vocab_size=1)
    return _embedder(folder, "cls", normalize=True)


def xlm_roberta_reranker(folder):
    kind = transformers.AutoModelForSequenceClassification
    return _transformer(folder, kind, "xlm-roberta", _XLM_R, **_SIZES, type_vocab_size=1, num_labels=1)


def distilbert_dense(folder):
    _transformer(folder, transformers.AutoModel, "distilbert", MINILM, **_SIZES, hidden_dim=128)
    return _embedder(folder, ("max", "mean_sqrt_len_tokens"), dense=True)


def mpnet(folder):
    _transformer(folder, transformers.AutoModel, "mpnet", MINILM, **_SIZES)
    return _embedder(folder, "mean")


def bert_prompted(folder):
    """Its heads are too narrow for the native attention, so its texts are padded."""
    _transformer(folder, transformers.AutoModel, "bert", MINILM, **_SIZES | {"num_attention_heads": 4})
    return _embedder(folder, "weightedmean", include_prompt=False, prompts=PROMPTS, default_prompt_name="document")


def qwen3_embedding(folder):
    """As Qwen3-Embedding: no head, an end token after each text, and its state as the vector."""
    tokenizer = new_tokenizer(None)
    tokenizer.add_eos_token, tokenizer.padding_side = True, "left"
    config = transformers.Qwen3Config(**TEXT | {"initializer_range": SPREAD / 2}, num_hidden_layers=2, head_dim=32)
    save(folder, uneven(transformers.Qwen3Model), config, tokenizer)
    return _embedder(folder, "lasttoken", normalize=True, prompts=PROMPTS)
