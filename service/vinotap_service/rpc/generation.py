"""GenerationService."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, replace

import grpc

from vinotap.v1 import error_pb2, generation_pb2_grpc
from vinotap.v1 import generation_pb2 as pb
from vinotap_service.chat.reply.events import Done
from vinotap_service.rpc.calls import Caller, as_request_error, handling, tenant_in
from vinotap_service.rpc.errors import Context, code_of
from vinotap_service.rpc.replies import join_events, write_event
from vinotap_service.rpc.requests import read_generate, read_tokenize
from vinotap_service.serving.request import Request
from vinotap_service.serving.service import Service
from vinotap_service.serving.suggestions import DEFAULT_TOKENS

_SPARE_PLACES = 4  # for suggestions, which a full queue of batch work must not keep out


class GenerationServicer(generation_pb2_grpc.GenerationServiceServicer):
    """Streams are written and not yielded: gRPC leaves a generator unclosed when the caller goes away during a send."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._events("Generate", request, context) as events:
            async for event in events:
                await self._write(context, event)

    async def GenerateUnary(self, request: pb.GenerateUnaryRequest, context: Context) -> pb.GenerateUnaryResponse:
        async with self._events("GenerateUnary", request.request, context) as events:
            return join_events([event async for event in events])

    async def Autocomplete(self, requests: AsyncIterator[pb.AutocompleteRequest], context: Context) -> None:  # type: ignore[override]
        async with handling("Autocomplete", context, self._service) as caller:
            reading = asyncio.ensure_future(anext(requests, None))
            work: asyncio.Task[pb.AutocompleteResponse] | None = None
            try:
                while request := await reading:
                    tenant_in(context.invocation_metadata() or (), self._service.keys)  # it may have been revoked
                    reading = asyncio.ensure_future(anext(requests, None))
                    work = asyncio.create_task(self._suggest(request, caller))
                    await asyncio.wait([reading, work], return_when=asyncio.FIRST_COMPLETED)
                    if work.done() or not reading.result():
                        await self._write(context, await work)
                    work.cancel()
            finally:
                for task in filter(None, (reading, work)):
                    task.cancel()

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._admitted("Tokenize", context) as caller:
            model = self._service.model
            tokens = await model.tokenize(replace(read_tokenize(request, self._service.limits), tenant=caller.tenant))
            return pb.TokenizeResponse(token_ids=tokens, context_length=model.card.context_length)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._admitted("Detokenize", context):
            return pb.DetokenizeResponse(text=await self._service.model.detokenize(list(request.token_ids)))

    @asynccontextmanager
    async def _admitted(self, method: str, context: Context) -> AsyncIterator[Caller]:
        async with handling(method, context, self._service) as caller:
            with self._service.admission():
                yield caller

    async def _write(self, context: Context, response: object) -> None:
        async with self._service.limits.progress():  # a caller who stops reading must not keep its place
            await context.write(response)

    @asynccontextmanager
    async def _events(
        self, method: str, message: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[AsyncIterator[pb.GenerateResponse]]:
        async with self._admitted(method, context) as caller, aclosing(self._reply(message, caller, context)) as events:
            yield events

    async def _reply(
        self, message: pb.GenerateRequest, caller: Caller, context: Context
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request = replace(read_generate(message, self._service.limits), tenant=caller.tenant, id=caller.request_id)
        if (left := context.time_remaining()) is not None:
            request = replace(request, wishes=replace(request.wishes, queue_by=time.monotonic() + left))
        async with aclosing(self._service.generate(request)) as events:
            async for event, meter in events:
                if isinstance(event, Done):
                    caller.facts.update(asdict(event.usage), ttft_ms=round(event.timing.ttft_ms, 1))
                yield write_event(event, meter)

    async def _suggest(self, request: pb.AutocompleteRequest, caller: Caller) -> pb.AutocompleteResponse:
        max_tokens = request.max_tokens if request.HasField("max_tokens") else DEFAULT_TOKENS
        try:
            with self._service.admission(_SPARE_PLACES):
                asker = Request(tenant=caller.tenant, id=caller.request_id)
                text, usage = await self._service.suggest(request.context, max_tokens, asker)
            return pb.AutocompleteResponse(id=request.id, suggestion=text, usage=pb.Usage(**asdict(usage)))
        except Exception as cause:
            error = as_request_error(cause, "Autocomplete", caller.request_id)
            if code_of(error) is grpc.StatusCode.UNAVAILABLE:
                raise error from None  # ends the stream, so that the caller moves to another replica
            self._service.metrics.count_failure(error.reason)
            failure = error_pb2.Failure(
                reason=error_pb2.ErrorReason.Value(f"ERROR_REASON_{error.reason.name}"), message=str(error)
            )
            return pb.AutocompleteResponse(id=request.id, failure=failure)
