"""Completes a text as it is typed."""

import codecs
import re

from vinotap_service.chat.reply.choice import ChoiceWriter, Style
from vinotap_service.chat.reply.events import Event, Text
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.job import Finish
from vinotap_service.engine.logprobs import Score

DEFAULT_TOKENS, MOST_TOKENS = 20, 30

_LONGEST_WORD = 24
_CHARACTERS_PER_TOKEN = 6  # more than most text has
_LAST_WORD = re.compile(rf" ?\S{{0,{_LONGEST_WORD}}}\Z")
# A full stop ends a sentence only before a space, which spares "3.14".
_END = re.compile(r"[.!?\u2026][\"')\]\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f]|(?=[\r\n])")


def split_last_word(context: str, window: int) -> tuple[str, str]:
    """The text before the last word, and that word with its space.

    Half a word has other tokens than its start has in the whole word. So the model writes the last word again.
    """
    word = _LAST_WORD.search(context, max(len(context) - _LONGEST_WORD - 1, 0))
    start, step = word.start() if word else len(context), _CHARACTERS_PER_TOKEN * window
    return context[max(start // step - 1, 0) * step : start], context[start:]


def recent(tokens: list[int], window: int) -> list[int]:
    """At most `window` tokens. The start moves in large steps, so that the cached prefix survives more typing."""
    step = max(window // 2, 1)
    return tokens[max(-(-(len(tokens) - window) // step), 0) * step :]


def pattern_after(word: str) -> str:
    """Writes `word`, and goes on with more than a line's end or a second space."""
    spelled = "".join(f"\\x{{{ord(character):x}}}" for character in word)
    return spelled + (r"[^\r\n ]" if word.endswith(" ") else r"[^\r\n]") + "(?s:.*)"


class SuggestionWriter(ChoiceWriter):
    """Gives the whole suggestion as one Text."""

    def __init__(self, vocabulary: Vocabulary, context: str, word: str, max_tokens: int) -> None:
        super().__init__(0, vocabulary, Style())
        self._context = context
        self._typed = len(word.encode())
        self._tokens_left = max_tokens
        self._written = b""

    def push(self, token: int, score: Score | None) -> list[Event]:
        self._written += self._vocabulary[token]
        self._tokens_left -= len(self._written) > self._typed
        return self.finish("stop") if not self._tokens_left or _END.search(self._suggestion()) else []

    def finish(self, reason: Finish) -> list[Event]:
        self.ended, text = True, self._suggestion()
        text = (text[: end.end()] if (end := _END.search(text)) else text).rstrip()
        # A small model may start the last sentence over.
        repeats = len(text.split()) > 2 and text.strip() in self._context[-2 * len(text) :]
        return [Text(0, "" if repeats else text, [])]

    def _suggestion(self) -> str:
        return codecs.getincrementaldecoder("utf-8")("ignore").decode(self._written[self._typed :])
