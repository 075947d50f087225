"""Splits a reply's text into thought, answer and tool calls."""

import enum
import json
from dataclasses import dataclass

from vinotap_service.chat.formats.calls import HermesCalls, UnfinishedError
from vinotap_service.chat.formats.thoughts import ThoughtTags
from vinotap_service.chat.reply.stops import split_at_first
from vinotap_service.engine.job import Finish


class Place(enum.Enum):
    ANSWER = enum.auto()
    THOUGHT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True, slots=True)
class Piece:
    place: Place
    text: str  # for a call, its arguments as JSON
    name: str = ""  # of a call


@dataclass(frozen=True, slots=True)
class Syntax:
    thought: ThoughtTags | None = None
    starts_in_thought: bool = False
    calls: HermesCalls | None = None
    formatted: bool = False  # a grammar writes the answer, so a tag inside it is only text

    @property
    def tags(self) -> tuple[str, ...]:
        thought = (*self.thought.openings, self.thought.closing) if self.thought else ()
        return (*thought, self.calls.opening, self.calls.closing, *self.calls.inner_tags) if self.calls else thought


class ReplyParser:
    """Holds back whatever may become a tag, so the pieces do not depend on how the text is split."""

    def __init__(self, syntax: Syntax) -> None:
        self.place = Place.THOUGHT if syntax.starts_in_thought else Place.ANSWER
        self.held = ""
        self._thought, self._calls, self._formatted = syntax.thought, syntax.calls, syntax.formatted
        self._newlines_to_skip = int(syntax.starts_in_thought)
        self._after_call = False
        self._answering = False
        self._has_thought = syntax.starts_in_thought
        self._body = ""

    def push(self, text: str, finish: Finish | None = None) -> list[Piece]:
        pieces: list[Piece] = []
        self.held += text
        while True:
            self._skip_padding()
            before, tag, self.held = split_at_first(self.held, self._tags(), last=False)
            if self.place is Place.ANSWER and not self._answering and (before if self._formatted else before.strip()):
                # Fewer tags count from here on, so the same text is read again.
                self._answering, self.held = True, before + (tag or "") + self.held
                continue
            if finish and not tag:
                rest, tag, self.held = self._settle(finish)
                before += rest
            if self.place is Place.CALL:
                self._body += before
            elif before:
                pieces.append(Piece(self.place, before))
            if not tag:
                return pieces + (self._end_call(None) if finish and self.place is Place.CALL else [])
            pieces += self._enter(tag)

    def _tags(self) -> tuple[str, ...]:
        thought, calls = self._thought, self._calls
        if self.place is Place.CALL and calls:
            return (calls.closing,)
        if self.place is Place.THOUGHT and thought:
            return f"\n{thought.closing}", thought.closing
        if self._formatted:  # a grammar's thought is opened in the prompt
            return (calls.opening,) if calls and not self._answering else ()
        tags = [calls.opening] if calls else []
        if thought and (thought.anywhere or not self._answering):
            tags += [*thought.openings, thought.closing]
        elif thought and self._has_thought:
            tags.append(thought.closing)  # a model whose thought was closed for it may close it again
        return tuple(tags)

    def _enter(self, tag: str) -> list[Piece]:
        if self.place is Place.CALL:
            return self._end_call(tag)
        if self._thought and tag in self._thought.openings:
            self.place, self._newlines_to_skip, self._has_thought = Place.THOUGHT, 1, True
        elif self._thought and tag.endswith(self._thought.closing):
            self.place, self._newlines_to_skip = Place.ANSWER, len(self._thought.gap)
        else:
            self.place = Place.CALL
        return []

    def _skip_padding(self) -> None:
        if self._after_call:
            self.held = self.held.lstrip()
        while self._newlines_to_skip and self.held.startswith("\n"):
            self.held, self._newlines_to_skip = self.held[1:], self._newlines_to_skip - 1
        if self.held:
            self._newlines_to_skip, self._after_call = 0, False

    def _settle(self, finish: Finish) -> tuple[str, str | None, str]:
        """What the held text is, now that no more will come. A tag that was cut short is dropped."""
        before, tag, rest = split_at_first(self.held, self._tags(), last=True)
        if tag:
            return before, tag, rest if finish == "stop" else ""
        return before if finish == "stop" and self.place is Place.ANSWER else "", None, ""

    def _end_call(self, tag: str | None) -> list[Piece]:
        """A block that holds no call comes out as text, so that nothing is lost."""
        try:
            calls = self._calls.read(self._body) if self._calls else []
            pieces = [Piece(Place.CALL, _as_json(arguments), name) for name, arguments in calls]
        except (ValueError, TypeError, RecursionError) as error:
            if tag and isinstance(error, UnfinishedError):
                self._body += tag
                return []
            for quote in self._calls.inner_tags if self._calls else ():
                self._body = self._body.replace(quote, '"')
            pieces = [Piece(Place.ANSWER, self._body)] if self._body.strip() else []
        self.place, self._body, self._after_call = Place.ANSWER, "", True
        return pieces


def _as_json(arguments: object) -> str:
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="replace").decode()  # an escape may have spelled half a surrogate pair
