"""Splits a reply's text into thought, answer and tool calls."""

from dataclasses import dataclass

from vinotap_service.chat.formats.base import ChatFormat
from vinotap_service.chat.formats.calls import Piece, Place, Tool
from vinotap_service.chat.formats.scanner import REREADS, Scanner
from vinotap_service.chat.formats.thoughts import ThoughtTags
from vinotap_service.chat.reply.stops import split_at_first
from vinotap_service.engine.job import Finish


@dataclass(frozen=True, slots=True)
class Syntax:
    thought: ThoughtTags | None = None
    starts_in_thought: bool = False
    calls: ChatFormat | None = None
    formatted: bool = False  # a grammar writes the answer, so a tag inside it is only text
    tools: tuple[Tool, ...] = ()
    muted: tuple[str, ...] = ()  # tags that are left out of the answer
    free_thought: bool = False  # no grammar or budget waits for the thought's closing tag
    continues: bool = False  # the prompt holds the start of the reply

    @property
    def tags(self) -> tuple[str, ...]:
        return (self.thought.tags if self.thought else ()) + (self.calls.tags if self.calls else ())


class _CallParser:
    """Runs a format's `read` on text as it arrives."""

    def __init__(self, syntax: ChatFormat, tools: tuple[Tool, ...], rereads: int) -> None:
        self.scan = Scanner(rereads=rereads)
        self._reading = syntax.read(self.scan, tools)
        self.has_called = False

    def push(self, text: str, finish: Finish | None) -> tuple[list[Piece], str | None]:
        """Returns pieces, and the text after the calls (None until they end). A call that is cut stays partial."""
        scan = self.scan
        scan.text, scan.ended, scan.pieces = scan.text + text, finish == "stop", []
        is_over = next(self._reading, True)
        self.has_called = self.has_called or any(piece.place is Place.CALL for piece in scan.pieces)
        return scan.pieces, scan.text[scan.at :] if is_over else None


class ReplyParser:
    """Holds back whatever may become a tag, so the pieces do not depend on how the text is split."""

    def __init__(self, syntax: Syntax) -> None:
        self.place = Place.THOUGHT if syntax.starts_in_thought else Place.ANSWER
        self.held = ""
        self._syntax = syntax
        self._thought, self._calls, self._formatted = syntax.thought, syntax.calls, syntax.formatted
        self._newlines_to_skip = int(syntax.starts_in_thought and not syntax.continues)
        self._after_call = False
        self._answering = syntax.continues and not syntax.starts_in_thought
        self._has_thought = syntax.starts_in_thought
        self._call_parser: _CallParser | None = None
        self._rereads = REREADS

    def push(self, text: str, finish: Finish | None = None) -> list[Piece]:
        pieces: list[Piece] = []
        self.held += text
        while True:
            if self._call_parser:
                found, after = self._call_parser.push(self.held, finish)
                pieces, self.held = pieces + found, after or ""
                self._answering |= any(piece.place is Place.ANSWER and piece.text.strip() for piece in found)
                if after is None:
                    return pieces
                self._rereads = self._call_parser.scan.rereads
                self.place, self._after_call, self._call_parser = Place.ANSWER, self._call_parser.has_called, None
            self._skip_padding()
            before, tag, self.held = split_at_first(self.held, self._tags(), last=False)
            if self.place is Place.ANSWER and not self._answering and (before if self._formatted else before.strip()):
                # The answer has begun, and some tags are plain text inside it, so scan the same text again.
                self._answering, self.held = True, before + (tag or "") + self.held
                continue
            if finish and not tag:
                rest, tag, self.held = self._settle(finish)
                before += rest
            if before:
                pieces.append(Piece(self.place, before))
            if not tag:
                return pieces
            self._enter(tag)

    def _tags(self) -> tuple[str, ...]:
        thought = self._thought
        if self.place is Place.THOUGHT and thought:
            may_call = self._calls and self._calls.ends_thought and self._syntax.free_thought
            return f"\n{thought.closing}", thought.closing, *(self._calls.tags[:1] if self._calls and may_call else ())
        # Beside a format, only a tag begins a call. Without one, Llama 3's calls look like an answer in JSON.
        tags = self._calls.openings(self._answering or self._formatted) if self._calls else ()
        if self._formatted:  # with a grammar, the prompt has already opened any thought
            return () if self._answering else tags
        if thought and (thought.anywhere or not self._answering):
            tags += thought.tags
        elif thought and self._has_thought:
            tags += (thought.closing,)  # after a budget has closed its thought, a model may close it again
        return tags + self._syntax.muted + (thought.around_answer if thought and self._has_thought else ())

    def _enter(self, tag: str) -> None:
        if self._thought and tag in self._thought.openings:
            self.place, self._newlines_to_skip, self._has_thought = Place.THOUGHT, 1, True
        elif self._thought and tag.endswith(self._thought.closing):
            self.place, self._newlines_to_skip = Place.ANSWER, self._thought.gap.count("\n")
        elif self._calls and tag in self._calls.openings(self._answering):
            self.place, self.held = Place.CALL, tag + self.held
            self._call_parser = _CallParser(self._calls, self._syntax.tools, self._rereads)

    def _skip_padding(self) -> None:
        if self._after_call:
            self.held = self.held.lstrip()
        while self._newlines_to_skip and self.held.startswith("\n"):
            self.held, self._newlines_to_skip = self.held[1:], self._newlines_to_skip - 1
        if self.held:
            self._newlines_to_skip, self._after_call = 0, False

    def _settle(self, finish: Finish) -> tuple[str, str | None, str]:
        """Splits the held text when the reply ends. A tag that was cut short is dropped."""
        before, tag, rest = split_at_first(self.held, self._tags(), last=True)
        if tag:
            return before, tag, rest if finish == "stop" else ""
        return before if finish == "stop" and self.place is Place.ANSWER else "", None, ""
