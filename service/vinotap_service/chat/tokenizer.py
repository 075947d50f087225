"""Text to tokens, in a way that lets users' text hold the spelling of a control token."""

import secrets

import tokenizers

from vinotap_service.chat.escaping import Escaper
from vinotap_service.chat.formats import STEERING_TAGS
from vinotap_service.chat.infill import INFILL_TAGS

_SECRET = secrets.token_hex(8)
_ANCHOR = f"\ue000{_SECRET}\ue001"  # a dummy first token, so that the text after it gets no leading space


class TooManyTokensError(Exception):
    def __init__(self, count: int, exact: bool) -> None:
        self.amount = f"{count}" if exact else f"more than {count}"


class Tokenizer:
    """Control tokens are recognised only under secret aliases, which `encode` gives to those that were not escaped.

    The text is still tokenized in one piece, so without escapes the result is exactly that of transformers.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """Modifies `backend`, so do not use it elsewhere afterwards."""
        backend.add_special_tokens(
            [
                token.content
                for token in backend.get_added_tokens_decoder().values()
                if token.content in STEERING_TAGS | INFILL_TAGS and not token.special
            ]
        )
        controls = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        self.controls = frozenset(controls)
        self._backend = backend
        self._aliases = {token.content: f"\ue000{_SECRET}{index}\ue001" for index, token in controls.items()}
        self.escaper = Escaper(self._aliases)
        self.escape, self.unescape = self.escaper.escape, self.escaper.unescape
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in controls.values()
            ]
        )
        backend.add_tokens([tokenizers.AddedToken(_ANCHOR, normalized=False)])
        self._real_ids = {backend.token_to_id(self._aliases[token.content]): i for i, token in controls.items()}

    def encode(self, text: str, limit: int, add_start: bool = False) -> list[int]:
        """Raises TooManyTokensError past `limit` tokens, after work in proportion to the limit and not to the text."""
        length = 8 * limit + 1024
        while length < len(text):
            # Cutting the text changes only its last few tokens.
            if len(self._encode(text[:length], add_start)) > limit + 128:
                raise TooManyTokensError(limit, exact=False)
            length *= 4
        tokens = self._encode(text, add_start)
        if len(tokens) > limit:
            raise TooManyTokensError(len(tokens), exact=True)
        return tokens

    def encode_continuation(self, text: str) -> list[int]:
        """A short text that follows other text, and so gets no space put before it."""
        return self._encode(_ANCHOR + text, add_start=False)[1:]

    def encode_plain(self, text: str, limit: int) -> list[int]:
        """Like `encode`, for a caller's text that follows other text and holds no control tokens."""
        try:
            return self.encode(_ANCHOR + self.escape(text), limit + 1)[1:]
        except TooManyTokensError:
            raise TooManyTokensError(limit, exact=False) from None

    def is_token(self, text: str) -> bool:
        return self._backend.token_to_id(text) is not None

    def _encode(self, text: str, add_start: bool) -> list[int]:
        text = self.unescape(self.escaper.control.sub(lambda match: self._aliases[match[0]], text))
        # The batch form releases the GIL, so the event loop keeps running.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_start)
        return [self._real_ids.get(token, token) for token in encoding.ids]
