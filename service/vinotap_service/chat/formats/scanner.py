"""Lets a parser be written as if it had the whole text: it is a generator, and yields whenever it needs more."""

from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

from vinotap_service.chat.formats.calls import NAME_CHARACTERS, Piece, Place

Result = TypeVar("Result")
Reading = Generator[None, None, Result]

BLANKS = " \t\r\n"
REREADS = 3  # in one reply


class NoCallError(Exception):
    """The text is no call, or ends in the middle of a value."""


class Scanner:
    """No method decides before it has enough text, so what a parser gives does not depend on how the text is split."""

    def __init__(self, text: str = "", ended: bool = False, rereads: int = REREADS) -> None:
        self.text, self.ended, self.rereads = text, ended, rereads
        self.at = 0  # a parser may move it back
        self.settled = 0  # the text before this has been given as calls
        self.calling = ""  # the name of the call that is being given
        self.pieces: list[Piece] = []

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, *marks: str) -> Reading[str]:
        """The longest of the marks that comes next, or ""."""
        while not self.ended and any(map(self._may_become, marks)):
            yield
        return max((mark for mark in marks if self.text.startswith(mark, self.at)), key=len, default="")

    def take(self, *marks: str) -> Reading[str]:
        mark = yield from self.sees(*marks)
        self.at += len(mark)
        return mark

    def take_run(self, characters: str = BLANKS, most: int = -1) -> Reading[str]:
        start = self.at
        while self.at - start != most and (character := (yield from self.peek())) and character in characters:
            self.at += 1
        return self.text[start : self.at]

    def take_until(self, *marks: str) -> Reading[str]:
        start = self.at
        while (yield from self.take_unless(*marks)):
            pass
        return self.text[start : self.at]

    def take_unless(self, *marks: str) -> Reading[str]:
        """The next character, or "" at a mark and at the end."""
        character = "" if (yield from self.sees(*marks)) else (yield from self.peek())
        self.at += len(character)
        return character

    def take_name(self) -> Reading[str]:
        if not (name := (yield from self.take_run(NAME_CHARACTERS))):
            raise NoCallError
        return name

    def expect(self, *marks: str) -> Reading[None]:
        """Takes a mark, after any blanks."""
        yield from self.take_run()
        if not (yield from self.take(*marks)):
            raise NoCallError

    def back_out(self, opening: str) -> None:
        """Returns to the start of what proved to be no call, since another call may begin within it.

        After a few such returns that text is given as it is, or blocks that never end would take quadratic time.
        """
        if opening in (passed := self.text[self.settled : self.at]):
            if not self.rereads:
                self.give(passed)
                return
            self.rereads -= 1
        self.at = self.settled

    def begin_call(self, name: str) -> None:
        self.calling = name
        self.pieces.append(Piece(Place.CALL, "", name, partial=True))

    def give(self, text: str) -> None:
        """Adds to the arguments of the open call, or else to the answer."""
        piece = Piece(Place.CALL, text, self.calling, partial=True) if self.calling else Piece(Place.ANSWER, text)
        if self.pieces and replace(last := self.pieces[-1], text=text) == piece:
            self.pieces[-1] = replace(last, text=last.text + text)
        else:
            self.pieces.append(piece)

    def end_call(self) -> None:
        self.give("")
        self.pieces[-1] = replace(self.pieces[-1], partial=False)
        self.calling, self.settled = "", self.at

    def _may_become(self, mark: str) -> bool:
        return len(mark) > len(self.text) - self.at and mark.startswith(self.text[self.at :])
