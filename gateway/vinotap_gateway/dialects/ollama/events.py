"""gRPC replies as Ollama's, whole or in lines."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.replies import token_logprobs
from vinotap_gateway.core.streams import Framing

# Puts a choice, or a piece of one, into the fields of a route.
Shape = Callable[[pb.Choice], Json]

_NANOSECONDS = 1_000_000  # in a millisecond


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


# Ollama's clients parse every line as JSON, so there can be no keep-alive.
JSON_LINES = Framing(b"application/x-ndjson", "{}\n", "", "", error_body)


def as_message(choice: pb.Choice) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
        for call in choice.tool_calls
    ]
    message = {"role": "assistant", "content": choice.text}
    return {"message": message | _present(thinking=choice.reasoning, tool_calls=calls)}


def as_response(choice: pb.Choice) -> Json:
    return {"response": choice.text, **_present(thinking=choice.reasoning)}


def empty_reply(model: str, shape: Shape, reason: str) -> Json:
    return {**_line(model, shape, pb.Choice()), "done": True, "done_reason": reason}


def whole_reply(reply: pb.GenerateUnaryResponse, shape: Shape) -> Json:
    [choice] = reply.choices
    return _line(reply.model, shape, choice) | _ending(choice.finish_reason, reply.usage, reply.timing)


async def reply_lines(
    events: AsyncGenerator[pb.GenerateResponse, None], shape: Shape
) -> AsyncGenerator[Json | None, None]:
    async with aclosing(events):
        model, reason = (await anext(events)).accepted.model, pb.FINISH_REASON_UNSPECIFIED
        yield None
        async for event in events:
            match event.WhichOneof("event"):
                case "text" | "reasoning":
                    piece = pb.Choice(text=event.text, reasoning=event.reasoning, logprobs=event.logprobs)
                    yield _line(model, shape, piece)
                case "tool_call":
                    yield _line(model, shape, pb.Choice(tool_calls=[event.tool_call]))
                case "finish_reason":
                    reason = event.finish_reason
                case "done":
                    yield _line(model, shape, pb.Choice()) | _ending(reason, event.done.usage, event.done.timing)


def _line(model: str, shape: Shape, choice: pb.Choice) -> Json:
    logprobs = _present(logprobs=token_logprobs(choice.logprobs))
    return {"model": model, "created_at": datetime.now(UTC).isoformat(), **shape(choice), **logprobs, "done": False}


def _ending(reason: pb.FinishReason.ValueType, usage: pb.Usage, timing: pb.Timing) -> Json:
    return {
        "done": True,
        "done_reason": "length" if reason == pb.FINISH_REASON_LENGTH else "stop",
        "total_duration": round(timing.total_ms * _NANOSECONDS),
        "load_duration": 0,
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_duration": round((timing.ttft_ms - timing.queue_ms) * _NANOSECONDS),
        "eval_count": usage.completion_tokens,
        "eval_duration": round((timing.total_ms - timing.ttft_ms) * _NANOSECONDS),
    }


def _present(**fields: Sequence[object]) -> Json:
    return {name: value for name, value in fields.items() if value}
