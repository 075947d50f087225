"""Prompts for filling in the middle: the text before a gap and the text after it, between a model's own tokens."""

from collections.abc import Callable
from dataclasses import dataclass

# What stands before the prefix, before the suffix, and before the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),  # LFM2
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]"),  # Codestral: the suffix comes first, and the middle goes on from the prefix
)
# A chat model's end tokens may not include those with which it ends a middle.
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|repo_name|>",
    "\u2581<EOT>",
)

INFILL_TAGS = frozenset([*(tag for spelling in _SPELLINGS for tag in spelling), *_ENDS])


@dataclass(frozen=True, slots=True)
class Infill:
    marks: tuple[int, ...]
    end_tokens: frozenset[int]

    def tokens(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before_prefix, before_suffix, *before_middle = self.marks
        parts = [before_prefix, *prefix], [before_suffix, *suffix]
        return [*parts[0], *parts[1], *before_middle] if before_middle else [*parts[1], *parts[0]]


def find_infill(token_of: Callable[[str], int | None]) -> Infill | None:
    def known(tags: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(token for token in map(token_of, tags) if token is not None)

    marks = next((known(spelling) for spelling in _SPELLINGS if len(known(spelling)) == len(spelling)), None)
    return Infill(marks, frozenset(marks + known(_ENDS))) if marks else None
