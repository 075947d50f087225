"""The service's events to protobuf replies."""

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
    Reasoning,
    ScoredToken,
    Text,
    TokenLogprob,
    Traced,
)
from vinotap_service.tasks.meter import Meter

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
    "cancelled": pb.FINISH_REASON_CANCELLED,
}


def write_event(event: Event, meter: Meter) -> pb.GenerateResponse:
    match event:
        case Echo(choice, text, logprobs):
            response = pb.GenerateResponse(choice=choice, echo=text, logprobs=map(_logprob, logprobs))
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
    response.completion_tokens, response.token_latency_ms = meter.completion_tokens, 1000 * meter.token_latency
    return response


def join_events(events: list[pb.GenerateResponse]) -> pb.GenerateUnaryResponse:
    """Built from the stream's own messages, so that the two cannot differ."""
    accepted, done = events[0].accepted, events[-1].done
    by_choice: list[list[pb.GenerateResponse]] = [[] for _ in range(accepted.choices)]
    for event in events[1:-1]:
        by_choice[event.choice].append(event)
    return pb.GenerateUnaryResponse(
        id=accepted.id,
        model=accepted.model,
        system_fingerprint=accepted.system_fingerprint,
        choices=map(_join_choice, by_choice),
        warnings=accepted.warnings,
        dropped_messages=accepted.dropped_messages,
        **{field.name: value for field, value in done.ListFields()},
    )


def _join_choice(events: list[pb.GenerateResponse]) -> pb.Choice:
    return pb.Choice(
        text="".join(event.echo + event.text for event in events),
        reasoning="".join(event.reasoning for event in events),
        tool_calls=(event.tool_call for event in events if event.HasField("tool_call")),
        finish_reason=events[-1].finish_reason,
        stop_string=events[-1].stop_string,
        logprobs=(logprob for event in events for logprob in event.logprobs),
    )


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
