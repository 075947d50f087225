"""The bytes that each token stands for."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

from vinotap_service.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Joining tokens' bytes gives the same text however the tokens are grouped, which a stream depends on."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int) -> None:
        """`size` is the width of the model's logits, which may be padded past the tokenizer's last token."""
        steps = list(_decoder_steps(json.loads(backend.decoder.__getstate__()) if backend.decoder else {}))
        to_bytes = _byte_reader(steps)
        added = backend.get_added_tokens_decoder()
        self.controls = frozenset(index for index, token in added.items() if token.special)
        # Added tokens are not in the byte-level alphabet, but SentencePiece's are in its spelling.
        as_written = added if to_bytes is not _read_sentencepiece else {}
        self.token_bytes = [
            added[index].content.encode() if index in as_written else to_bytes(backend.id_to_token(index) or "")
            for index in range(size)
        ]
        # SentencePiece puts a space before the first word, which is no part of the text.
        self.spaces_first_word = any(
            (step["type"] == "Strip" and step["start"])
            or (step["type"] == "Metaspace" and step["prepend_scheme"] != "never")
            for step in steps
        )

    def __len__(self) -> int:
        return len(self.token_bytes)

    def __getitem__(self, token: int) -> bytes:
        return self.token_bytes[token]

    def decode(self, tokens: list[int]) -> str:
        """The text of a whole prompt, with control tokens spelled out."""
        pieces = [self.token_bytes[token] for token in tokens]
        if (first := self.first_word(tokens)) is not None:
            pieces[first] = pieces[first].removeprefix(b" ")
        return b"".join(pieces).decode(errors="replace")

    def first_word(self, tokens: list[int]) -> int | None:
        """The index of the token whose leading space the tokenizer added, if it adds one."""
        words = (index for index, token in enumerate(tokens) if token not in self.controls)
        return next(words, None) if self.spaces_first_word else None


def _decoder_steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder.get("type") == "Sequence":
        for step in decoder["decoders"]:
            yield from _decoder_steps(step)
    elif decoder:
        yield decoder


def _byte_reader(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        # Printable bytes stand for themselves; the others are spelled, in order, from U+0100.
        printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
        table = {0x100 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - printable))}
        return lambda piece: piece.translate(table).encode("latin-1", errors="replace")
    if kinds & {"Metaspace", "Replace"}:
        return _read_sentencepiece
    raise StartupError("The model's tokenizer is neither byte-level nor SentencePiece; choose another model.")


def _read_sentencepiece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()
