"""Builds a response from the events of a gRPC reply, and gives the stream's typed events on the way."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.replies import measurements, token_logprobs
from vinotap_gateway.dialects.responses import ids
from vinotap_gateway.dialects.responses.items import tool_name
from vinotap_gateway.dialects.responses.requests import ResponseBody
from vinotap_gateway.dialects.responses.tools import functions_of

# By an item's type: what its deltas and their end are named after.
_STREAMED = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}


class ResponseBuilder:
    """Items follow one another, and at most one is open. Nothing that an event holds is changed afterwards."""

    def __init__(self, body: ResponseBody, response_id: str) -> None:
        self.response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "output": [],
            **body.echo(),
        }
        self._namespaced = {
            tool_name(group.name, function.name): {"namespace": group.name, "name": function.name}
            for group, function in functions_of(body.tools)
            if group
        }
        self._numbers = itertools.count()
        self._accepted = pb.Accepted()
        self._output: list[Json] = []
        self._item: Json = {}  # the open one, as it was announced
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._unsent: list[pb.TokenLogprob] = []

    def take(self, event: pb.GenerateResponse) -> Iterator[Json]:
        match event.WhichOneof("event"):
            case "accepted":
                self._accepted = event.accepted
                self.update(model=event.accepted.model)
                yield self._event("created", response=self.response)
                yield self._event("in_progress", response=self.response)
            case "reasoning" if event.reasoning:
                yield from self._write("reasoning", event.reasoning)
            case "text":
                self._unsent += event.logprobs  # a token that is only part of a character has no text yet
                if event.text or (self._unsent and self._item.get("type") == "message"):
                    yield from self._write("message", event.text)
            case "tool_call_piece":
                piece = event.tool_call_piece
                yield from self._write_call(piece.id, piece.name, piece.arguments)
            case "tool_call":
                if self._item.get("type") != "function_call":  # it came without pieces
                    yield from self._write_call(event.tool_call.id, event.tool_call.name, event.tool_call.arguments)
                yield from self._close()
            case "finish_reason":
                yield from self._finish(event.finish_reason == pb.FINISH_REASON_LENGTH)
            case "done":
                facts = measurements(event.done, self._accepted.warnings, self._accepted.dropped_messages)
                self.update(usage=_usage(event.done.usage), vinotap=facts)

    def take_whole(self, reply: pb.GenerateUnaryResponse) -> None:
        [choice], event = reply.choices, pb.GenerateResponse
        accepted = pb.Accepted(model=reply.model, warnings=reply.warnings, dropped_messages=reply.dropped_messages)
        spending = reply.spending if reply.HasField("spending") else None
        for one in (
            event(accepted=accepted),
            event(reasoning=choice.reasoning),
            event(text=choice.text, logprobs=choice.logprobs),
            *(event(tool_call=call) for call in choice.tool_calls),
            event(finish_reason=choice.finish_reason),
            event(done=pb.Summary(usage=reply.usage, timing=reply.timing, spending=spending)),
        ):
            list(self.take(one))

    def update(self, **fields: Any) -> None:
        self.response = self.response | fields

    def final_event(self) -> Json:
        """It is named after the status: completed, incomplete or failed."""
        return self._event(self.response["status"], response=self.response)

    def error_event(self, error: ApiError) -> Json:
        """The API's reference has the error's fields at the top. OpenAI's SDKs raise only if they find `error`."""
        body = error.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def failed_event(self, error: ApiError) -> Json:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"  # the API allows few codes here
        facts = {"code": code, "message": str(error)}
        self.update(status="failed", error=facts, output=self._output, store=False, completed_at=None)
        return self.final_event()

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._item.get("type") != kind:
            yield from self._open(kind)
        yield self._delta(text)

    def _write_call(self, call_id: str, name: str, arguments: str) -> Iterator[Json]:
        if name:
            names = self._namespaced.get(name, {"name": name})
            yield from self._open("function_call", call_id=call_id, **names, arguments="")
        if arguments:
            yield self._delta(arguments)

    def _finish(self, cut_short: bool) -> Iterator[Json]:
        kinds = {item.get("type") for item in (*self._output, self._item)}
        if not (cut_short or kinds & {"message", "function_call"}):  # frameworks ask again until they get one of these
            yield from self._open("message")
        yield from self._close(status := "incomplete" if cut_short else "completed")
        ending = (
            {"incomplete_details": {"reason": "max_output_tokens"}} if cut_short else {"completed_at": int(time.time())}
        )
        self.update(status=status, output=self._output, **ending)

    def _open(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close()
        if kind != "function_call":
            fields = {"role": "assistant", "content": []} if kind == "message" else {"summary": [], "content": []}
        item_id = ids.for_item(kind, self.response["id"], f"o{len(self._output)}")
        self._item = {"type": kind, "id": item_id, "status": "in_progress", **fields}
        self._pieces, self._logprobs = [], []
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if kind != "function_call":
            yield self._about_item("content_part.added", part=self._part(""))

    def _delta(self, text: str) -> Json:
        self._pieces.append(text)
        extras = {}
        if self._item["type"] == "message":
            extras["logprobs"], self._unsent = token_logprobs(self._unsent), []
            self._logprobs += extras["logprobs"]
        return self._about_item(f"{_STREAMED[self._item['type']]}.delta", delta=text, **extras)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if not (item := self._item):
            return
        text, done = "".join(self._pieces), f"{_STREAMED[item['type']]}.done"
        if item["type"] == "function_call":
            yield self._about_item(done, name=item["name"], arguments=text)
            item = item | {"status": status, "arguments": text}
        else:
            yield self._about_item(done, text=text, **({"logprobs": self._logprobs} if "role" in item else {}))
            yield self._about_item("content_part.done", part=(part := self._part(text)))
            item = item | {"status": status, "content": [part]}
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = {}

    def _part(self, text: str) -> Json:
        extras = {"annotations": [], "logprobs": list(self._logprobs)} if self._item["type"] == "message" else {}
        return {"type": _STREAMED[self._item["type"]], "text": text, **extras}

    def _about_item(self, event: str, **fields: Any) -> Json:
        fields |= {} if self._item["type"] == "function_call" else {"content_index": 0}
        return self._event(event, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, event: str, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
