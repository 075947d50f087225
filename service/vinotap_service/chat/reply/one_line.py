"""Puts JSON on one line as it arrives, whatever blanks the model writes."""


class OneLine:
    """Outside strings, one space follows each comma and colon, and all other blanks go."""

    def __init__(self) -> None:
        self._in_string = self._escaping = self._owes_space = False

    def push(self, text: str) -> str:
        kept = []
        for character in text:
            if self._in_string:
                self._in_string = self._escaping or character != '"'
                self._escaping = not self._escaping and character == "\\"
                kept.append(character)
            else:
                kept.append(" " * self._owes_space + character.strip())
                self._in_string, self._owes_space = character == '"', character in ",:"
        return "".join(kept)
