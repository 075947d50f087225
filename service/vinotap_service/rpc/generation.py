"""GenerationService."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial

import grpc

from vinotap.limits import require_size
from vinotap.v1 import error_pb2, generation_pb2_grpc
from vinotap.v1 import generation_pb2 as pb
from vinotap_service.chat.messages import Recording, parts_of
from vinotap_service.chat.reply.events import Done
from vinotap_service.errors import making_progress
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.models.tasks import Task
from vinotap_service.rpc.calls import as_request_error, handling, identify
from vinotap_service.rpc.errors import Context, code_of
from vinotap_service.rpc.replies import EventWriter, WholeReply
from vinotap_service.rpc.requests import given, read_generate, read_tokenize
from vinotap_service.tasks.autocomplete import autocomplete
from vinotap_service.tasks.generate.request import Request
from vinotap_service.tasks.generate.task import generate
from vinotap_service.tasks.generate.voice_notes import VoiceNotes
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller
from vinotap_service.tasks.tokenize import detokenize, tokenize
from vinotap_service.tasks.transcribe.model import SpeechModel

_SPARE_PLACES = 4  # for suggestions, which a full queue of batch work must not keep out


class GenerationServicer(generation_pb2_grpc.GenerationServiceServicer):
    """Streams are written and not yielded: gRPC leaves a generator unclosed when the caller goes away during a send."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._voice_notes = VoiceNotes(service.loader.fetcher)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            handling("Generate", context, self._service) as caller,
            aclosing(self._reply(request, caller, context)) as events,
        ):
            async for event in events:
                await self._write(context, event)

    async def GenerateUnary(self, request: pb.GenerateUnaryRequest, context: Context) -> pb.GenerateUnaryResponse:
        async with handling("GenerateUnary", context, self._service) as caller:
            whole = WholeReply(self._service.limits.max_reply_mb)
            async with aclosing(self._reply(request.request, caller, context, is_streamed=False)) as events:
                async for event in events:
                    whole.add(event)
            return whole.response

    async def Autocomplete(self, requests: AsyncIterator[pb.AutocompleteRequest], context: Context) -> None:  # type: ignore[override]
        async with handling("Autocomplete", context, self._service) as caller:
            reading = asyncio.ensure_future(anext(requests, None))
            work: asyncio.Task[pb.AutocompleteResponse] | None = None
            try:
                while request := await reading:
                    identify(context.invocation_metadata(), self._service.keys)  # the key may have been revoked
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
        async with handling("Tokenize", context, self._service) as caller:
            asked = await read_tokenize(request, self._service.limits)
            asked = await self._transcribed(asked, request.model, caller)
            async with self._service.lease(ModelRequest(request.model), caller) as lease:
                tokens = await tokenize(asked, lease, caller)
                return pb.TokenizeResponse(token_ids=tokens, context_length=lease.model.card.context_length)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with (
            handling("Detokenize", context, self._service) as caller,
            self._service.lease(ModelRequest(request.model), caller) as lease,
        ):
            return pb.DetokenizeResponse(text=await detokenize(request.token_ids, lease.model))

    async def _write(self, context: Context, response: object) -> None:
        # A caller who stops reading must not keep its place.
        async with making_progress(self._service.limits.progress_timeout):
            await context.write(response)

    async def _reply(
        self, message: pb.GenerateRequest, caller: Caller, context: Context, is_streamed: bool = True
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        service = self._service
        request = await read_generate(message, service.limits, context.time_remaining(), is_streamed)
        request = await self._transcribed(request, message.model, caller)
        wanted = ModelRequest(message.model, given(message).get("keep_alive_seconds"))
        async with service.lease(wanted, caller, request.budget) as lease:
            meter = Meter(lease.model, caller, request.budget.arrived)
            writer = EventWriter(meter)
            async with aclosing(generate(request, lease, caller, service.conversations, meter)) as events:
                async for event in events:
                    if isinstance(event, Done):
                        caller.facts.update(asdict(event.usage), ttft_ms=round(event.timing.ttft_ms, 1))
                    if response := writer.write(event):
                        yield response

    async def _transcribed(self, request: Request, model: str, caller: Caller) -> Request:
        service = self._service
        if not parts_of(request.messages, Recording) or await service.conversations.has_turn(request, caller.tenant):
            return request
        # A wrong name is refused before the work.
        chat_model, _ = await service.host.find_for(Task.GENERATE, model, caller.exact_model)
        service.host.require_task(chat_model, Task.GENERATE)
        lease = partial(service.lease_task, Task.TRANSCRIBE, SpeechModel, ModelRequest(""), caller)
        return await self._voice_notes.transcribed(request, caller, lease)

    async def _suggest(self, request: pb.AutocompleteRequest, caller: Caller) -> pb.AutocompleteResponse:
        arrived, max_tokens = time.monotonic(), request.max_tokens if request.HasField("max_tokens") else None
        try:
            # Here and not in the guard, so that the stream stays open.
            require_size(request.SerializeToString(), request.DESCRIPTOR, self._service.limits)
            async with self._service.lease(ModelRequest(request.model), caller, spare=_SPARE_PLACES) as lease:
                meter = Meter(lease.model, caller, arrived)
                text = await autocomplete(request.context, request.suffix, max_tokens, lease, caller, meter)
            return pb.AutocompleteResponse(id=request.id, suggestion=text, usage=pb.Usage(**asdict(meter.usage(0))))
        except Exception as cause:
            error = as_request_error(cause, caller)
            if code_of(error) is grpc.StatusCode.UNAVAILABLE:
                raise error from None  # ends the stream, so that the caller moves to another replica
            self._service.metrics.count_failure(caller.model, error.reason)
            failure = error_pb2.Failure(
                reason=error_pb2.ErrorReason.Value(f"ERROR_REASON_{error.reason.name}"), message=str(error)
            )
            return pb.AutocompleteResponse(id=request.id, failure=failure)
