"""Tokenizers of both kinds: a real byte-level one, and a small one in SentencePiece's style."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from tests.support.models import TEXT_MODEL, checkpoint


def byte_level():
    return AutoTokenizer.from_pretrained(checkpoint(TEXT_MODEL)).backend_tokenizer


def sentencepiece():
    pieces = ["<unk>", "<s>", "[INST]", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefgh", "▁a", "ab", "▁ab"]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(
        [AddedToken("<s>", normalized=False), AddedToken("[INST]", normalized=False, rstrip=True)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
