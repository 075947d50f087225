"""gRPC replies as OpenAI's, whole or in chunks."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.accounts import offload
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import measurements
from vinotap_gateway.dialects.openai.choices import ChoiceShape
from vinotap_gateway.dialects.openai.requests import StreamOptions

_FEW_TOKENS = 64
_CHOICE_EVENTS = ("text", "echo", "reasoning", "tool_call_piece", "tool_call", "finish_reason")


def whole_reply(reply: pb.GenerateUnaryResponse, shape: ChoiceShape) -> Json:
    return {
        **_head(reply, shape.id_prefix, shape.whole_object),
        "choices": (shape.whole(index, choice) for index, choice in enumerate(reply.choices)),
        "usage": _final_usage(reply.usage),
        "vinotap": measurements(reply, reply.warnings, reply.dropped_messages),
    }


async def reply_chunks(
    events: AsyncGenerator[pb.GenerateResponse, None], shape: ChoiceShape, options: StreamOptions
) -> AsyncGenerator[Json | None, None]:
    async with aclosing(events):
        accepted = (await anext(events)).accepted
        head = _head(accepted, shape.id_prefix, shape.chunk_object)

        def chunk(choice: Json, completion_tokens: int) -> Json:
            body = {**head, "choices": [choice]}
            if options.continuous_usage_stats:
                body["usage"] = _usage(accepted.prompt_tokens, completion_tokens)
            elif options.include_usage:
                body["usage"] = None
            return body

        for opening in map(shape.opening, range(accepted.choices)):
            yield opening and chunk(opening, 0)
        unfinished, last = accepted.choices, {}
        async for event in events:
            kind = event.WhichOneof("event")
            is_short = len(event.logprobs) <= _FEW_TOKENS  # an echo has those of a whole prompt
            if kind in _CHOICE_EVENTS and (piece := await offload(partial(shape.piece, event), unless=is_short)):
                unfinished -= kind == "finish_reason"
                last = chunk(piece, event.completion_tokens)
                if options.include_token_latency:
                    last["vinotap"] = {"token_latency_ms": round(event.token_latency_ms, 3)}
                if unfinished:  # the last choice's final chunk is held back, to carry the `vinotap` object
                    yield last
            elif kind == "done":
                if options.include_usage:
                    yield last
                    last = {**head, "choices": [], "usage": _final_usage(event.done.usage)}
                yield {**last, "vinotap": measurements(event.done, accepted.warnings, accepted.dropped_messages)}


def _head(reply: pb.Accepted | pb.GenerateUnaryResponse, id_prefix: str, kind: str) -> Json:
    return {
        "id": id_prefix + reply.id,
        "object": kind,
        "created": int(time.time()),
        "model": reply.model,
        "system_fingerprint": reply.system_fingerprint,
    }


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _final_usage(usage: pb.Usage) -> Json:
    return {
        **_usage(usage.prompt_tokens, usage.completion_tokens),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
