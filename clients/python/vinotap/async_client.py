"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import Any, Self, Unpack

import grpc

from vinotap import _calls
from vinotap._calls import ChatOptions, Options, Source
from vinotap.errors import incomplete_stream
from vinotap.v1 import conversation_pb2, status_pb2
from vinotap.v1 import generation_pb2 as pb


class AsyncClient(_calls.Connection):
    """Client for asyncio, with the same methods. Make it inside the event loop that will use it."""

    _channels = grpc.aio

    async def generate(
        self,
        source: Source | pb.GenerateRequest,
        *,
        timeout: float | None = None,
        affinity: str | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request, accepted = _calls.generate_request(source, options), False
        key = _calls.affinity_key(affinity, request)
        await self._resolve()
        for attempt in self._pool.attempts(key, timeout, self._only):
            with attempt:
                await asyncio.sleep(attempt.delay)
                call, finished = self._start(attempt, "Generate", request, key), False
                try:
                    async for event in call:
                        opens, finished = event.HasField("accepted"), finished or event.HasField("done")
                        if not (opens and accepted):  # a retry is accepted again
                            accepted, attempt.streamed = True, not opens
                            yield event
                finally:
                    call.cancel()
                if not finished:
                    raise incomplete_stream()
                return

    async def generate_unary(
        self,
        source: Source | pb.GenerateRequest,
        *,
        timeout: float | None = None,
        affinity: str | None = None,
        **options: Unpack[Options],
    ) -> pb.GenerateUnaryResponse:
        request = _calls.generate_request(source, options)
        key = _calls.affinity_key(affinity, request)
        reply: pb.GenerateUnaryResponse = await self._call(
            "GenerateUnary", pb.GenerateUnaryRequest(request=request), timeout, key
        )
        return reply

    async def autocomplete(
        self, requests: AsyncIterable[pb.AutocompleteRequest], *, affinity: str | None = None
    ) -> AsyncGenerator[pb.AutocompleteResponse, None]:
        key = _calls.affinity_key(affinity, pb.GenerateRequest())
        await self._resolve()
        with (attempt := next(self._pool.attempts(key, None, self._only))):
            attempt.streamed = True
            call = self._start(attempt, "Autocomplete", requests, key)
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def tokenize(
        self, source: Source, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> list[int]:
        return list((await self._call("Tokenize", _calls.tokenize_request(source, options), timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str((await self._call("Detokenize", pb.DetokenizeRequest(token_ids=token_ids), timeout)).text)

    async def conversation(
        self, conversation_id: str, *, timeout: float | None = None
    ) -> conversation_pb2.GetConversationResponse:
        request = conversation_pb2.GetConversationRequest(conversation_id=conversation_id)
        reply: conversation_pb2.GetConversationResponse = await self._call("GetConversation", request, timeout)
        return reply

    async def conversations(
        self, page_size: int = 0, page_token: str = "", *, timeout: float | None = None
    ) -> conversation_pb2.ListConversationsResponse:
        request = conversation_pb2.ListConversationsRequest(page_size=page_size, page_token=page_token)
        reply: conversation_pb2.ListConversationsResponse = await self._call("ListConversations", request, timeout)
        return reply

    async def delete_conversation(self, conversation_id: str, *, timeout: float | None = None) -> bool:
        request = conversation_pb2.DeleteConversationRequest(conversation_id=conversation_id)
        return bool((await self._call("DeleteConversation", request, timeout)).deleted)

    async def models(self, *, timeout: float | None = None) -> list[status_pb2.Model]:
        return list((await self._call("ListModels", status_pb2.ListModelsRequest(), timeout)).models)

    async def replicas(self) -> list[Self]:
        await self._resolve()
        return self._each()

    async def is_serving(self, *, timeout: float | None = None) -> bool:
        return bool(await self._call("Check", b"", timeout) == _calls.HEALTHY)

    async def status(self, *, timeout: float | None = None) -> status_pb2.GetStatusResponse:
        reply: status_pb2.GetStatusResponse = await self._call("GetStatus", status_pb2.GetStatusRequest(), timeout)
        return reply

    async def metrics(self, *, timeout: float | None = None) -> list[status_pb2.MetricFamily]:
        return list((await self._call("GetMetrics", status_pb2.GetMetricsRequest(), timeout)).families)

    async def stats(self, *, timeout: float | None = None) -> status_pb2.GetStatsResponse:
        reply: status_pb2.GetStatsResponse = await self._call("GetStats", status_pb2.GetStatsRequest(), timeout)
        return reply

    async def telemetry(self, *, timeout: float | None = None) -> status_pb2.GetTelemetryResponse:
        reply: status_pb2.GetTelemetryResponse = await self._call(
            "GetTelemetry", status_pb2.GetTelemetryRequest(), timeout
        )
        return reply

    async def close(self) -> None:
        for replica in self._pool.known.values():
            await replica.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, timeout: float | None, key: str | None = None) -> Any:
        await self._resolve()
        for attempt in self._pool.attempts(key, timeout, self._only):
            with attempt:
                await asyncio.sleep(attempt.delay)
                return await self._start(attempt, method, request, key)
        return None

    async def _resolve(self) -> None:
        if self._pool.is_stale:
            await asyncio.to_thread(self._pool.resolve)
