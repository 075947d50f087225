"""gRPC replies as Ollama's, whole or in lines."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import count
from time import monotonic

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.replies import measurements, token_logprobs
from vinotap_gateway.core.streams import Framing
from vinotap_gateway.dialects.ollama import context

_OUR_NAMES = {
    "enable_thinking": "think",
    "max_tokens": "num_predict",
    "output_format": "format",
    "repetition_penalty": "repeat_penalty",
    "repetition_window": "repeat_last_n",
}


def error_body(error: ApiError) -> Json:
    field = "output_format" if error.param == "response_format" else error.param or ""
    return {"error": str(error).replace(field, _OUR_NAMES.get(field, field))}


# Ollama's clients parse every line as JSON, so there can be no keep-alive.
JSON_LINES = Framing(b"application/x-ndjson", "{}\n", "", "", error_body)


class Reply(ABC):
    """The reply to one request, which is about to be sent to the service. A route's subclass has its fields."""

    def __init__(self, request: pb.GenerateRequest, received_at: float) -> None:
        self._request = request
        self._received_at = received_at
        self._reading_ms = self._elapsed_ms()

    def empty(self, model: str, reason: str) -> Json:
        """For a request that only loads or unloads, once that is done."""
        elapsed = _nanoseconds(self._elapsed_ms())
        times = {"total_duration": elapsed, "load_duration": elapsed if reason == "load" else 0}
        return {**self._line(model, pb.Choice()), "done": True, "done_reason": reason, **times}

    def whole(self, reply: pb.GenerateUnaryResponse) -> Json:
        [choice] = reply.choices
        return self._line(reply.model, choice) | self._ending(reply, reply, choice.finish_reason, choice.text)

    async def lines(self, events: AsyncGenerator[pb.GenerateResponse, None]) -> AsyncGenerator[Json | None, None]:
        async with aclosing(events):
            accepted, reason, texts = (await anext(events)).accepted, pb.FINISH_REASON_UNSPECIFIED, []
            yield None
            async for event in events:
                match event.WhichOneof("event"):
                    case "text" | "reasoning":
                        texts.append(event.text)
                        piece = pb.Choice(text=event.text, reasoning=event.reasoning, logprobs=event.logprobs)
                        yield self._line(accepted.model, piece)
                    case "tool_call":  # whole, since its arguments are an object
                        yield self._line(accepted.model, pb.Choice(tool_calls=[event.tool_call]))
                    case "finish_reason":
                        reason = event.finish_reason
                    case "done":
                        ending = self._ending(accepted, event.done, reason, "".join(texts))
                        yield self._line(accepted.model, pb.Choice()) | ending

    @abstractmethod
    def _content(self, choice: pb.Choice) -> Json:
        """A choice, or a piece of one, in the fields of the route."""

    def _closing(self, text: str, dropped: int) -> Json:
        return {}

    def _line(self, model: str, choice: pb.Choice) -> Json:
        content = self._content(choice) | _present(logprobs=token_logprobs(choice.logprobs))
        return {"model": model, "created_at": datetime.now(UTC).isoformat(), **content, "done": False}

    def _ending(
        self,
        accepted: pb.Accepted | pb.GenerateUnaryResponse,
        summary: pb.Summary | pb.GenerateUnaryResponse,
        reason: pb.FinishReason.ValueType,
        text: str,
    ) -> Json:
        usage, timing = summary.usage, summary.timing
        return {
            "done": True,
            "done_reason": "length" if reason == pb.FINISH_REASON_LENGTH else "stop",
            **self._closing(text, accepted.dropped_messages),
            # As in Ollama, both count from the request's arrival, so a loaded model has a short load_duration too.
            "total_duration": _nanoseconds(self._reading_ms + timing.total_ms),
            "load_duration": _nanoseconds(self._reading_ms + timing.load_ms),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(timing.ttft_ms - timing.queue_ms - timing.load_ms),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(timing.total_ms - timing.ttft_ms),
            "vinotap": measurements(summary, accepted.warnings, accepted.dropped_messages),
        }

    def _elapsed_ms(self) -> float:
        return 1000 * (monotonic() - self._received_at)


class ChatReply(Reply):
    def __init__(self, request: pb.GenerateRequest, received_at: float) -> None:
        super().__init__(request, received_at)
        self._indexes = count()  # Open WebUI joins calls that have the same index

    def _content(self, choice: pb.Choice) -> Json:
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}}
            for call, index in zip(choice.tool_calls, self._indexes, strict=False)
        ]
        message = {"role": "assistant", "content": choice.text}
        return {"message": message | _present(thinking=choice.reasoning, tool_calls=calls)}


class GenerateReply(Reply):
    def _content(self, choice: pb.Choice) -> Json:
        return {"response": choice.text, **_present(thinking=choice.reasoning)}

    def _closing(self, text: str, dropped: int) -> Json:
        return {"context": context.encode(self._request.messages, dropped, text)} if self._request.messages else {}


def _nanoseconds(milliseconds: float) -> int:
    return max(round(milliseconds * 1_000_000), 0)


def _present(**fields: Sequence[object]) -> Json:
    return {name: value for name, value in fields.items() if value}
