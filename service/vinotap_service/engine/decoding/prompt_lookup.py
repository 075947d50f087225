"""Guesses that text repeats: what followed the last tokens before will follow them again."""

from vinotap_service.engine.decoding.acceptance import Acceptance, Guess
from vinotap_service.engine.runner import MAX_DRAFT_ROWS

# The prior acceptance rate of a drafted token, by the length of the match before it.
_PRIOR = {2: 0.15, 3: 0.25, 4: 0.35, 6: 0.5, 8: 0.65, 16: 0.85}
_LONGEST = max(_PRIOR)
_END = "\U0010ffff"


class Lookup:
    """Guesses for one sequence, and tracks how often it was right. Tokens are kept as characters, for `str.rfind`."""

    def __init__(self, tokens: list[int], prediction: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which only grows
        # The prompt's end goes before a prediction, so that its very first token is guessed.
        self._text = _as_text(tokens[-_LONGEST:] + prediction) + _END if prediction else ""
        self._start = len(self._text)
        self._acceptance = Acceptance(_PRIOR)
        self._last: list[tuple[int, int]] = []  # each token last guessed, with the length of its match

    def guess(self) -> Guess:
        """Also scores the previous guess against the new tokens, so that rates are learnt even without drafts."""
        new = self._tokens[len(self._text) - self._start :]
        self._acceptance.judge(self._last, new)
        self._text += _as_text(new)
        matched, after = 0, len(self._text)
        for length in _PRIOR:
            if (at := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            matched, after = length, at + length
        following = self._text[after : after + MAX_DRAFT_ROWS].partition(_END)[0]
        self._last = [(ord(token), _bucket(matched + offset)) for offset, token in enumerate(following)]
        guess = Guess()
        for token, length in self._last:
            guess.add(token, self._acceptance.rate(length))
        return guess


def _bucket(matched: int) -> int:
    return max(length for length in _PRIOR if length <= matched)


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
