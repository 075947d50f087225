"""Keeps a caller's text from being read as control tokens."""

import re
import secrets
from collections.abc import Iterable


class Escaper:
    """Breaks the spelling of a control token with a secret marker, which `Tokenizer.encode` takes out again."""

    def __init__(self, controls: Iterable[str], marker: str = "") -> None:
        self._controls = sorted(controls, key=len, reverse=True)
        # Digits pass unchanged through all that a template does to text: trim, upper, tojson.
        self._marker = marker or str(10**30 + secrets.randbelow(10**30))
        self._prefixes = {name[:length] for name in self._controls for length in range(1, len(name))}
        self._longest = max(map(len, self._controls), default=0)
        self.control = re.compile("|".join(map(re.escape, self._controls)) or "(?!)")

    def __reduce__(self) -> tuple[object, ...]:
        return Escaper, (self._controls, self._marker)

    def escape(self, text: str) -> str:
        """Also breaks the start of a control token at the end of `text`, since the next text could complete it."""
        text = self.control.sub(lambda match: match[0][0] + self._marker + match[0][1:], text)
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._prefixes:
                return text[: start + 1] + self._marker + text[start + 1 :]
        return text

    def escape_tag_name(self, name: str) -> str:
        """For an escaped name that a template may write as `<name>` and `</name>`."""
        return self._marker + name if any(self.control.match(f"{start}{name}>") for start in ("<", "</")) else name

    def disguise(self, word: str) -> str:
        """Hides a word from a template that would compare it with its own. The model still reads the word."""
        return word + self._marker

    def unescape(self, text: str) -> str:
        return text.replace(self._marker, "")
