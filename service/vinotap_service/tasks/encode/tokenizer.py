"""Text to an encoder's tokens. A control token that a caller spells stays text."""

from dataclasses import dataclass

import tokenizers
from tokenizers import normalizers

_MARGIN = 32  # tokens; cutting a text changes only its last few


@dataclass(frozen=True, slots=True)
class Template:
    """The control tokens around a text, or around a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # whether the second text's tokens are of type 1

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a model wants before each text. `tokens` reach to its last control token, and `text` is the rest."""

    tokens: list[int]
    text: str
    length: int  # in tokens, of both


class EncoderTokenizer:
    def __init__(self, definition: str, lower_case: bool, prompts: dict[str, str], unknown: str | None) -> None:
        self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_truncation()
        backend.no_padding()
        if lower_case:
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        added = backend.get_added_tokens_decoder().items()
        controls = {index: token.content for index, token in added if token.special and token.content != unknown}
        self.single, self.pair = self._template("a"), self._template("a", "a")
        self.prompts = {name: self._prompt(text, controls) for name, text in {**prompts, "": ""}.items()}
        backend.encode_special_tokens = True
        # A Unigram vocabulary, such as XLM-R's, also has its control tokens as ordinary pieces.
        self._spellings = {index: self._spell(text) for index, text in controls.items()}

    def encode(self, texts: list[str], limit: int) -> list[list[int]]:
        """Each text's tokens, but no more than `limit` + 1. The work is in proportion to that, and not to the text."""
        results: list[list[int]] = [[] for _ in texts]
        pending, length = list(range(len(texts))), 8 * (limit + _MARGIN)
        while pending:
            # The batch form releases the GIL, so the event loop keeps running.
            encoded = self._backend.encode_batch_fast(
                [texts[one][:length] for one in pending], add_special_tokens=False
            )
            for index, encoding in zip(pending, encoded, strict=True):
                results[index] = encoding.ids[: limit + _MARGIN]
            pending = [one for one in pending if len(texts[one]) > length and len(results[one]) < limit + _MARGIN]
            length *= 4
        return [self._as_text(tokens)[: limit + 1] for tokens in results]

    def _as_text(self, tokens: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(tokens):
            return tokens
        return [piece for token in tokens for piece in self._spellings.get(token, [token])]

    def _spell(self, text: str) -> list[int]:
        return [token for token in map(self._backend.token_to_id, text) if token is not None]

    def _template(self, *texts: str) -> Template:
        encoding, parts, part = self._backend.encode(*texts), ([], [], []), 0  # type: ignore[var-annotated]
        for token, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if sequence is None:
                parts[part].append(token)
            else:
                part = 2 if sequence == len(texts) - 1 else 1
        return Template(*parts, has_types=any(encoding.type_ids))

    def _prompt(self, text: str, controls: dict[int, str]) -> Prompt:
        encoding = self._backend.encode(text, add_special_tokens=False)
        count = max((index + 1 for index, token in enumerate(encoding.ids) if token in controls), default=0)
        return Prompt(encoding.ids[:count], text[encoding.offsets[count - 1][1] if count else 0 :], len(encoding.ids))
