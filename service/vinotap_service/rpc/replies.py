"""The service's events to protobuf replies."""

import io
from dataclasses import asdict
from typing import Any

from vinotap.v1 import budget_pb2, entropy_pb2, message_pb2
from vinotap.v1 import generation_pb2 as pb
from vinotap_service.chat.reply.events import (
    Accepted,
    Called,
    CallPiece,
    ChoiceEnd,
    Done,
    Echo,
    Event,
    PromptScores,
    Reasoning,
    ScoredToken,
    Text,
    TokenLogprob,
    Traced,
)
from vinotap_service.resources import MIB
from vinotap_service.tasks.generate.reply_size import reply_too_large
from vinotap_service.tasks.meter import Meter

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
    "cancelled": pb.FINISH_REASON_CANCELLED,
}


class EventWriter:
    """Writes one reply's events. A prompt's scores are converted once, for all of its choices."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._prompt_scores = bytearray()  # serialized messages, which parse as one with all their entries

    def write(self, event: Event) -> pb.GenerateResponse | None:
        """None for what is sent with a later event."""
        if isinstance(event, PromptScores):
            if event.is_first:
                self._prompt_scores.clear()
            self._prompt_scores += pb.GenerateResponse(logprobs=map(_logprob, event.logprobs)).SerializeToString()
            return None
        response = _write(event)
        if isinstance(event, Echo):
            response.MergeFromString(bytes(self._prompt_scores))
        meter = self._meter
        response.completion_tokens, response.token_latency_ms = meter.completion_tokens, 1000 * meter.token_latency
        return response


def _write(event: Event) -> pb.GenerateResponse:
    match event:
        case Echo(choice, text):
            response = pb.GenerateResponse(choice=choice, echo=text)
        case Reasoning(choice, text):
            response = pb.GenerateResponse(choice=choice, reasoning=text)
        case Called(choice, call):
            response = pb.GenerateResponse(choice=choice, tool_call=message_pb2.ToolCall(**asdict(call)))
        case CallPiece(choice, index, call_id, name, arguments):
            piece = pb.ToolCallPiece(index=index, id=call_id, name=name, arguments=arguments)
            response = pb.GenerateResponse(choice=choice, tool_call_piece=piece)
        case Text(choice, text, logprobs):
            response = pb.GenerateResponse(choice=choice, text=text, logprobs=map(_logprob, logprobs))
        case ChoiceEnd(choice, reason, stop):
            response = pb.GenerateResponse(choice=choice, finish_reason=_FINISH_REASONS[reason], stop_string=stop)
        case Accepted():
            response = pb.GenerateResponse(accepted=pb.Accepted(**asdict(event)))
        case Done(usage, timing, turn, spending):
            summary = pb.Summary(usage=pb.Usage(**asdict(usage)), timing=pb.Timing(**asdict(timing)))
            if turn:
                summary.turn.CopyFrom(pb.StoredTurn(**asdict(turn)))
            if spending:
                levers = [budget_pb2.Lever.Value(f"LEVER_{lever.upper()}") for lever in spending.given_up]
                facts: dict[str, Any] = {**asdict(spending), "given_up": levers}
                summary.spending.CopyFrom(budget_pb2.Spending(**facts))
            response = pb.GenerateResponse(done=summary)
    return response


class WholeReply:
    """Built from the stream's own messages, so that the two cannot differ. It keeps none of them."""

    def __init__(self, limit_mb: int) -> None:
        self.response = pb.GenerateUnaryResponse()
        self._limit_mb, self._size = limit_mb, 0
        self._texts: list[tuple[io.StringIO, io.StringIO]] = []  # each choice's answer and reasoning

    def add(self, event: pb.GenerateResponse) -> None:
        match event.WhichOneof("event"):
            case "accepted":
                same = "id", "model", "system_fingerprint", "warnings", "dropped_messages"
                self.response = pb.GenerateUnaryResponse(**{name: getattr(event.accepted, name) for name in same})
                self.response.choices.extend([pb.Choice()] * event.accepted.choices)
                self._texts = [(io.StringIO(), io.StringIO()) for _ in self.response.choices]
            case "done":
                for choice, (text, reasoning) in zip(self.response.choices, self._texts, strict=True):
                    choice.text, choice.reasoning = text.getvalue(), reasoning.getvalue()
                summary = {field.name: value for field, value in event.done.ListFields()}
                self.response.MergeFrom(pb.GenerateUnaryResponse(**summary))
            case _:
                self._add_to_choice(event)

    def _add_to_choice(self, event: pb.GenerateResponse) -> None:
        choice, (text, reasoning) = self.response.choices[event.choice], self._texts[event.choice]
        choice.finish_reason, choice.stop_string = event.finish_reason, event.stop_string
        calls, words = [event.tool_call] if event.HasField("tool_call") else [], event.echo + event.text
        self._size += len((words + event.reasoning).encode())
        self._size += sum(one.ByteSize() for one in (*calls, *event.logprobs))
        if self._size > self._limit_mb * MIB:
            raise reply_too_large(self._limit_mb)
        text.write(words)
        reasoning.write(event.reasoning)
        choice.tool_calls.extend(calls)
        choice.logprobs.extend(event.logprobs)


def _logprob(logprob: TokenLogprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token=_scored(logprob.token),
        top=map(_scored, logprob.top),
        text_offset=logprob.text_offset,
        lookahead=_lookahead(logprob.lookahead) if logprob.lookahead else None,
    )


def _lookahead(traced: Traced) -> entropy_pb2.Lookahead:
    candidates = [entropy_pb2.Candidate(**asdict(one), piece=_piece(data)) for one, data in traced.candidates]
    return entropy_pb2.Lookahead(alpha=traced.alpha, candidates=candidates)


def _scored(token: ScoredToken) -> pb.ScoredToken:
    return pb.ScoredToken(id=token.id, piece=_piece(token.data), data=token.data, logprob=token.logprob)


def _piece(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
