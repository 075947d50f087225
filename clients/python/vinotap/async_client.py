"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, Self, Unpack, cast

import grpc

from vinotap import _calls, names
from vinotap._calls import ChatOptions, EmbedOptions, Inputs, Options, RerankOptions, Source, TranscribeOptions
from vinotap._pool import Attempt
from vinotap._routing import Call, Plan, Result, Steps, Wait
from vinotap.errors import incomplete_stream, translate
from vinotap.messages import File
from vinotap.v1 import conversation_pb2, embedding_pb2, model_pb2, response_pb2, status_pb2, transcription_pb2
from vinotap.v1 import generation_pb2 as pb

_BACKGROUND: set[asyncio.Task[Any]] = set()  # the event loop holds only weak references to tasks


class AsyncClient(_calls.Connection):
    """Client for asyncio, with the same methods. Make it inside the event loop that will use it."""

    _channels = grpc.aio

    def generate(
        self,
        source: Source | pb.GenerateRequest,
        *,
        timeout: float | None = None,
        affinity: str | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request = _calls.generate_request(source, options)
        return self._stream("Generate", request, "accepted", timeout, _calls.affinity_key(affinity, request))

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
            "GenerateUnary", pb.GenerateUnaryRequest(request=request), timeout, request.model, key
        )
        return reply

    async def autocomplete(
        self, requests: AsyncIterable[pb.AutocompleteRequest], *, model: str = "", affinity: str | None = None
    ) -> AsyncGenerator[pb.AutocompleteResponse, None]:
        key, rest = _calls.affinity_key(affinity, pb.GenerateRequest()), aiter(requests)
        if (first := await anext(rest, None)) is None:
            return
        with await self._next((await self._plan(None)).attempts(model or first.model, key, "Autocomplete")) as attempt:
            attempt.streamed, name = True, attempt.route.name or model or first.model
            call = self._start(attempt, "Autocomplete", _named(first, rest, name), key)
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def tokenize(
        self, source: Source, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> list[int]:
        request = _calls.tokenize_request(source, options)
        return list((await self._call("Tokenize", request, timeout, request.model)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "", timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, model=model)
        return str((await self._call("Detokenize", request, timeout, model)).text)

    async def embed(
        self,
        inputs: Inputs | embedding_pb2.EmbedRequest,
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> embedding_pb2.EmbedResponse:
        request = _calls.embed_request(inputs, options)
        reply: embedding_pb2.EmbedResponse = await self._call("Embed", request, timeout, request.model)
        return reply

    async def rerank(
        self,
        query: str | embedding_pb2.RerankRequest,
        documents: Iterable[str] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> embedding_pb2.RerankResponse:
        request = _calls.rerank_request(query, documents, options)
        reply: embedding_pb2.RerankResponse = await self._call("Rerank", request, timeout, request.model)
        return reply

    def transcribe(
        self,
        audio: File | transcription_pb2.TranscribeRequest,
        *,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> AsyncGenerator[transcription_pb2.TranscribeResponse, None]:
        return self._stream("Transcribe", _calls.transcribe_request(audio, options), "started", timeout)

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

    async def rename_conversation(self, conversation_id: str, title: str, *, timeout: float | None = None) -> None:
        request = conversation_pb2.RenameConversationRequest(conversation_id=conversation_id, title=title)
        await self._call("RenameConversation", request, timeout)

    async def delete_conversation(self, conversation_id: str, *, timeout: float | None = None) -> bool:
        request = conversation_pb2.DeleteConversationRequest(conversation_id=conversation_id)
        return bool((await self._call("DeleteConversation", request, timeout)).deleted)

    async def store_response(self, response: response_pb2.StoredResponse, *, timeout: float | None = None) -> None:
        await self._call("StoreResponse", response_pb2.StoreResponseRequest(response=response), timeout)

    async def response(self, response_id: str, *, timeout: float | None = None) -> response_pb2.StoredResponse:
        request = response_pb2.GetResponseRequest(response_id=response_id)
        reply: response_pb2.GetResponseResponse = await self._call("GetResponse", request, timeout)
        return reply.response

    async def response_chain(
        self, response_id: str, *, timeout: float | None = None
    ) -> list[response_pb2.StoredResponse]:
        request = response_pb2.GetResponseChainRequest(response_id=response_id)
        return list((await self._call("GetResponseChain", request, timeout)).responses)

    async def delete_response(self, response_id: str, *, timeout: float | None = None) -> bool:
        request = response_pb2.DeleteResponseRequest(response_id=response_id)
        return bool((await self._call("DeleteResponse", request, timeout)).deleted)

    async def models(self, *, timeout: float | None = None) -> list[status_pb2.Model]:
        if not (plan := await self._plan(timeout)).is_lone:
            return await self._run(plan.models())
        return list((await self._call("ListModels", status_pb2.ListModelsRequest(), timeout)).models)

    async def served_models(self, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        if not (plan := await self._plan(timeout)).is_lone:
            return await self._run(plan.served_models())
        return await self.hosted_models(timeout=timeout)

    async def load_model(
        self, model: str, keep_alive_seconds: float | None = None, *, timeout: float | None = None
    ) -> list[status_pb2.HostedModel]:
        request = model_pb2.LoadModelRequest(model=model, keep_alive_seconds=keep_alive_seconds)
        return await self._run((await self._plan(timeout)).on_every_host("LoadModel", request))

    async def unload_model(self, model: str, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        request = model_pb2.UnloadModelRequest(model=model)
        return await self._run((await self._plan(timeout)).on_every_host("UnloadModel", request))

    async def replicas(self, model: str | None = None) -> list[Self]:
        return self._each((await self._run((await self._plan(None)).route(model))).replicas)

    async def hosted_models(self, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        return names.hosted_by(await self.status(timeout=timeout))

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

    async def telemetry(self, *, model: str = "", timeout: float | None = None) -> status_pb2.GetTelemetryResponse:
        request = status_pb2.GetTelemetryRequest(model=model)
        reply: status_pb2.GetTelemetryResponse = await self._call("GetTelemetry", request, timeout, model)
        return reply

    async def close(self) -> None:
        for replica in self._pool.known.values():
            await replica.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(
        self, method: str, request: object, timeout: float | None, model: str | None = None, key: str | None = None
    ) -> Any:
        attempts = (await self._plan(timeout)).attempts(model, key, method)
        while True:
            with await self._next(attempts) as attempt:
                return await self._start(attempt, method, request, key)

    async def _stream(
        self, method: str, request: Any, opening: str, timeout: float | None, key: str | None = None
    ) -> AsyncGenerator[Any, None]:
        attempts, has_opened = (await self._plan(timeout)).attempts(request.model, key, method), False
        while True:
            with await self._next(attempts) as attempt:
                call, finished = self._start(attempt, method, request, key), False
                try:
                    async for event in call:
                        opens, finished = event.HasField(opening), finished or event.HasField("done")
                        if not (opens and has_opened):  # a retry opens again
                            has_opened, attempt.streamed = True, not opens
                            yield event
                finally:
                    call.cancel()
                if not finished:
                    raise incomplete_stream()
                return

    async def _plan(self, timeout: float | None) -> Plan:
        if self._pool.is_stale:
            await asyncio.to_thread(self._pool.resolve)
        return Plan(self._pool, self._only, self._submit, timeout)

    async def _next(self, attempts: Iterator[Wait | Attempt]) -> Attempt:
        while isinstance(step := next(attempts), Wait):
            await _wait(step)
        return step

    async def _run(self, steps: Steps[Result]) -> Result:
        try:
            while True:
                await _wait(next(steps))
        except StopIteration as end:
            return cast(Result, end.value)

    def _submit(self, call: Call) -> asyncio.Task[Any]:
        async def finish(pending: Any) -> Any:
            try:
                outcome = await pending
            except grpc.RpcError as error:
                outcome = translate(error)
            call.record(outcome)
            return outcome

        task = asyncio.create_task(finish(call.replica.methods[call.method](call.request, **self._options(call))))
        _BACKGROUND.add(task)
        task.add_done_callback(_BACKGROUND.discard)
        return task


async def _wait(step: Wait) -> None:
    if step.future:
        await asyncio.wait([step.future], timeout=step.seconds)
    else:
        await asyncio.sleep(step.seconds or 0)


async def _named(
    first: pb.AutocompleteRequest, rest: AsyncIterator[pb.AutocompleteRequest], model: str
) -> AsyncIterator[pb.AutocompleteRequest]:
    yield _calls.for_model(first, model)
    async for request in rest:
        yield _calls.for_model(request, model)
