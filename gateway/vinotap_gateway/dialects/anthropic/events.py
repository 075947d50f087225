"""gRPC replies as Anthropic's, whole or in named events."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import measurements
from vinotap_gateway.core.streams import NAMED_EVENT, SSE, Framing
from vinotap_gateway.dialects.anthropic.errors import error_body, in_callers_terms
from vinotap_gateway.dialects.anthropic.requests import MessagesBody
from vinotap_gateway.dialects.anthropic.signatures import sign

FRAMING = Framing(SSE.content_type, NAMED_EVENT, "", 'event: ping\ndata: {"type":"ping"}\n\n', error_body)


def whole_reply(reply: pb.GenerateUnaryResponse, body: MessagesBody, request: pb.GenerateRequest) -> Json:
    [choice], content = reply.choices, list[Json]()
    if choice.reasoning:
        shown, hidden = ("", choice.reasoning) if body.hides_thoughts else (choice.reasoning, "")
        content.append({"type": "thinking", "thinking": shown, "signature": sign(hidden)})
    if choice.text:
        content.append({"type": "text", "text": choice.text})
    content += (_tool_use(call.id, call.name, json.loads(call.arguments)) for call in choice.tool_calls)
    return {
        **_message(reply, content, reply.usage),
        **_ending(choice, reply.usage, request),
        "vinotap": measurements(reply, reply.warnings),
    }


async def reply_events(
    events: AsyncGenerator[pb.GenerateResponse, None], body: MessagesBody, request: pb.GenerateRequest
) -> AsyncGenerator[Json | None, None]:
    async with aclosing(events):
        with in_callers_terms(body.places):
            accepted = (await anext(events)).accepted
        # What the prefix cache holds is known only at the end, where message_delta corrects these counts.
        yield {
            "type": "message_start",
            "message": _message(accepted, [], pb.Usage(prompt_tokens=accepted.prompt_tokens)),
        }
        content, end = _Content(body.hides_thoughts), pb.Choice()
        async for event in events:
            for one in content.follow(event):
                yield one
            if event.HasField("finish_reason"):
                end = pb.Choice(finish_reason=event.finish_reason, stop_string=event.stop_string)
            elif event.HasField("done"):
                yield {
                    "type": "message_delta",
                    "delta": _ending(end, event.done.usage, request),
                    "usage": _usage(event.done.usage),
                    "vinotap": measurements(event.done, accepted.warnings),
                }
                yield {"type": "message_stop"}


class _Content:
    """Opens, fills and closes a streamed reply's blocks, one at a time."""

    def __init__(self, hides_thoughts: bool) -> None:
        self._hides_thoughts = hides_thoughts
        self._hidden: list[str] = []
        self._index = -1
        self._open = ""  # the type of the block that is open

    def follow(self, event: pb.GenerateResponse) -> Iterator[Json]:
        match event.WhichOneof("event"):
            case "text" if event.text:
                if self._open != "text":
                    yield from self._start({"type": "text", "text": ""})
                yield self._delta("text_delta", text=event.text)
            case "reasoning" if event.reasoning:
                if self._open != "thinking":
                    yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
                if self._hides_thoughts:
                    self._hidden.append(event.reasoning)
                else:
                    yield self._delta("thinking_delta", thinking=event.reasoning)
            case "tool_call_piece":
                if (piece := event.tool_call_piece).name:
                    yield from self._start(_tool_use(piece.id, piece.name, {}))
                yield self._delta("input_json_delta", partial_json=piece.arguments)
            case "tool_call":
                if self._open != "tool_use":  # an older service sends no pieces
                    yield from self._start(_tool_use(event.tool_call.id, event.tool_call.name, {}))
                    yield self._delta("input_json_delta", partial_json=event.tool_call.arguments)
                yield from self._stop()
            case "finish_reason":
                yield from self._stop()

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=sign("".join(self._hidden)))
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open, self._hidden = "", []


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _message(reply: pb.Accepted | pb.GenerateUnaryResponse, content: Sequence[Json], usage: pb.Usage) -> Json:
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _ending(choice: pb.Choice, usage: pb.Usage, request: pb.GenerateRequest) -> Json:
    if choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
        reason = "tool_use"
    elif choice.stop_string:
        reason = "stop_sequence"
    elif choice.finish_reason == pb.FINISH_REASON_STOP:
        reason = "end_turn"
    elif usage.completion_tokens < request.max_tokens and not request.budget.deadline_ms:
        reason = "model_context_window_exceeded"
    else:
        reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": choice.stop_string if reason == "stop_sequence" else None}


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # in this API, a prompt is the sum of three counts
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
