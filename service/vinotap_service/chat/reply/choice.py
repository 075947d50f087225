"""The events of one choice, as its tokens arrive."""

import codecs
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vinotap_service.chat.formats.calls import Piece, Place, ToolCall
from vinotap_service.chat.formats.thoughts import THINK
from vinotap_service.chat.reply.events import (
    Called,
    CallPiece,
    ChoiceEnd,
    Echo,
    Event,
    PromptScores,
    Reasoning,
    ScoredToken,
    Text,
    TokenLogprob,
    Traced,
)
from vinotap_service.chat.reply.one_line import OneLine
from vinotap_service.chat.reply.parser import ReplyParser, Syntax
from vinotap_service.chat.reply.stops import StopFilter
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.job import Finish
from vinotap_service.engine.logprobs import Score

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_ECHO_TOKENS = 128  # whose scores are made at once


@dataclass(frozen=True, slots=True)
class Style:
    syntax: Syntax = field(default_factory=Syntax)
    stops: tuple[str, ...] = ()
    drop_first_space: bool = False
    inline_thoughts: bool = False
    single_call: bool = False
    is_json: bool = False


class ChoiceWriter:
    """Emits whole characters only. Stop strings and log probabilities concern the answer, not thoughts or calls."""

    def __init__(self, index: int, vocabulary: Vocabulary, style: Style) -> None:
        self.index = index
        self.ended = False
        self.reasoning_tokens = 0
        self._vocabulary = vocabulary
        self._style = style
        self._tags = {tag.encode() for tag in style.syntax.tags}
        self._decoder = _Utf8Decoder("replace")
        self._parser = ReplyParser(style.syntax)
        self._stops = StopFilter(style.stops)
        self._drop_space = style.drop_first_space
        self._inline_thought_open = False
        self._one_line = OneLine() if style.is_json else None
        self._calls = 0  # whole ones
        self._call: ToolCall | None = None  # the one that is being written
        self._undecided_tokens = 0  # tokens held back because they may be the start of a thought's opening tag
        # Lengths of the answer, echo included: as the parser gave it, and as sent after the stop strings' filter.
        self._parsed = self._emitted = 0
        self._logprobs: deque[TokenLogprob] = deque()

    def echo(self, text: str) -> Echo:
        """Repeats the prompt. Call it before any `push`."""
        self._parsed = self._emitted = len(text)
        return Echo(self.index, text, [])

    def prompt_scores(self, prompt: list[int], text: str | None, scores: list[Score]) -> Iterator[PromptScores]:
        """`text` is the prompt as the caller wrote it, if as text."""
        # A start token that the tokenizer added is no part of the caller's text.
        added_start = text is not None and not text.encode().startswith(self._vocabulary[prompt[0]])
        hidden = 1 if added_start and prompt[0] in self._vocabulary.controls else 0
        first_word = self._vocabulary.first_word(prompt)
        decoder, offset = _Utf8Decoder("replace"), 0
        for start in range(0, len(prompt), _ECHO_TOKENS):
            logprobs = []
            for position in range(max(start, hidden), min(start + _ECHO_TOKENS, len(prompt))):
                score = scores[position - 1] if scores and position else None
                logprobs.append(self._logprob(prompt[position], score, offset, position == first_word))
                offset += len(decoder.decode(logprobs[-1].token.data))
            yield PromptScores(logprobs, is_first=not start)

    def push(self, token: int, score: Score | None) -> list[Event]:
        drop_space, self._drop_space = self._drop_space, False
        data = self._bytes(token, drop_space)
        silent = token in self._vocabulary.controls and data not in self._tags
        offset, place = self._parsed + len(self._parser.held), self._parser.place
        pieces = self._parser.push("" if silent else self._decoder.decode(data))
        self._undecided_tokens += 1
        if Place.THOUGHT in (place, self._parser.place):
            self.reasoning_tokens += self._undecided_tokens
        if self._parser.place is not Place.ANSWER or place is not Place.ANSWER or not self._parser.held:
            self._undecided_tokens = 0
        if score and place is Place.ANSWER:
            self._logprobs.append(self._logprob(token, score, offset, drop_space))
        events = self._write(pieces)
        if self._parser.place is not Place.ANSWER:  # the last tokens have turned out to be a tag
            self._logprobs = deque(one for one in self._logprobs if one.text_offset < self._parsed)
        return events + (self._end("stop") if self._stops.matched or self._has_its_call else [])

    def finish(self, reason: Finish) -> list[Event]:
        """Releases the held text. The bytes of an unfinished character are no text, and are left out."""
        events = self._write(self._parser.push("", reason))
        if not self._stops.matched:
            events += self._text(self._stops.push("", last=True), last=True)
        return events + self._end(reason)

    @property
    def _has_its_call(self) -> bool:
        return bool(self._calls) and self._style.single_call

    def _write(self, pieces: list[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if self._stops.matched or self._has_its_call:
                break
            events += self._inline_tag(opened=piece.place is Place.THOUGHT)
            if piece.place is Place.ANSWER:
                text = self._one_line.push(piece.text) if self._one_line else piece.text
                self._parsed += len(text)
                events += self._text(self._stops.push(text))
                continue
            events += self._text(self._stops.push("", last=True))  # held answer text goes out before what follows it
            if piece.place is Place.THOUGHT:
                events.append((Text if self._style.inline_thoughts else Reasoning)(self.index, piece.text, []))
            else:
                events += self._write_call(piece)
        return events

    def _write_call(self, piece: Piece) -> list[Event]:
        call = self._call or ToolCall(f"call_{secrets.token_hex(12)}", piece.name, "")
        head = ("", "") if self._call else (call.id, call.name)
        events: list[Event] = [CallPiece(self.index, self._calls, *head, piece.text)] if any(head) or piece.text else []
        call = replace(call, arguments=call.arguments + piece.text)
        self._call = call if piece.partial else None
        self._calls += not piece.partial
        return events if piece.partial else [*events, Called(self.index, call)]

    def _inline_tag(self, opened: bool) -> list[Event]:
        if not self._style.inline_thoughts or opened == self._inline_thought_open:
            return []
        self._inline_thought_open = opened
        return [Text(self.index, THINK.openings[0] if opened else THINK.closing, [])]

    def _text(self, text: str, last: bool = False) -> list[Event]:
        self._emitted += len(text)
        everything = last and not self._stops.matched
        logprobs = []
        while self._logprobs and (everything or self._logprobs[0].text_offset < self._emitted):
            logprobs.append(self._logprobs.popleft())
        return [Text(self.index, text, logprobs)] if text or logprobs else []

    def _end(self, reason: Finish) -> list[Event]:
        self.ended = True
        if self._stops.matched:
            # With a format, "stop" promises a valid answer, and one that a stop string cut is not.
            reason = "length" if self._style.syntax.formatted else "stop"
        if self._call:  # the model ended its reply in the middle of a call
            reason = "length"
        end = ChoiceEnd(self.index, "tool_calls" if self._calls and reason == "stop" else reason, self._stops.matched)
        return [*self._inline_tag(opened=False), end]

    def _logprob(self, token: int, score: Score | None, offset: int, drop_space: bool) -> TokenLogprob:
        own = ScoredToken(token, self._bytes(token, drop_space), score.logprob if score else None)
        top = [ScoredToken(i, self._bytes(i, drop_space), logprob) for i, logprob in (score.top if score else [])]
        seen = score.lookahead if score else None
        rivals = [(one, self._bytes(one.id, drop_space)) for one in seen.candidates] if seen else []
        return TokenLogprob(own, top, offset, Traced(seen.alpha, rivals) if seen else None)

    def _bytes(self, token: int, drop_space: bool) -> bytes:
        return self._vocabulary[token].removeprefix(b" ") if drop_space else self._vocabulary[token]
