"""Stands before every method, so that a new one cannot be left unguarded: checks the key, the share and the size."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError

from vinotap.fairness import Holding, Lane, Shares
from vinotap.limits import MIB, Limits, require_size
from vinotap_service.errors import Reason, RequestError, making_progress
from vinotap_service.host.admission import ON_ADMISSION
from vinotap_service.host.service import Service
from vinotap_service.rpc import health
from vinotap_service.rpc.calls import identify, refuse
from vinotap_service.rpc.errors import Context
from vinotap_service.tasks.model import Caller

_SMALL_BYTES = 64 * 1024
_READERS = 8  # of a tenant's requests at once. gRPC takes in only the start of one that is not being read.
_WAITING_REQUESTS = 8  # the room for large requests that are read and not yet admitted, in units of --max-request-mb


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service, most_calls: int) -> None:
        self._service = service
        self._calls = Shares(most_calls)
        self._memory = Shares(_WAITING_REQUESTS * service.limits.max_request_mb * MIB)
        self._readers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._lane_of = lru_cache(1024)(lambda tenant: Lane())

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if (handler := await continuation(details)) is None:
            return None
        is_open, tenant = details.method.startswith(f"/{health.NAME}/"), None
        try:
            tenant = identify(details.invocation_metadata, self._service.keys).tenant
        except RequestError as error:
            if not is_open:
                return self._refusing(error)
        if is_open and details.method.endswith("/Check"):  # it is short, and must pass when all else is full
            return handler

        async def behave(requests: Any, context: Context) -> Any:
            # A stream keeps its place while it is idle, so streams get only a share even on a server without keys.
            with Holding(self._calls, None if handler.request_streaming and not tenant else tenant) as place:
                if not place.resize(1):
                    return self._refuse(context, _overloaded("open calls (--max-connections)"))
                if is_open:
                    return await handler.stream_stream(requests, context)
                serve = self._serve_stream if handler.request_streaming else self._serve_one
                return await serve(handler, context, tenant or "")

        # As if its requests were a stream, since gRPC would otherwise read a whole request before any check.
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(behave, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(behave, None, handler.response_serializer)

    def _refusing(self, error: RequestError) -> Any:
        async def behave(requests: object, context: Context) -> None:
            self._refuse(context, error)

        return grpc.stream_stream_rpc_method_handler(behave)  # as a stream, the request is never read

    def _refuse(self, context: Context, error: Exception) -> None:
        refuse(context, error, self._service, Caller())

    async def _serve_one(self, handler: Any, context: Context, tenant: str) -> Any:
        with Holding(self._memory, tenant) as memory:
            try:
                # Without keys, each connection stands for a tenant, so that stalled requests hold up only their sender.
                async with (
                    making_progress(self._service.limits.progress_timeout),
                    self._readers.setdefault(tenant or context.peer(), asyncio.Semaphore(_READERS)),
                ):
                    payload = await context.read()
                if not isinstance(payload, bytes):
                    if context.done():  # gRPC has ended the call, as it does for a request that is too large
                        return None
                    raise RequestError(Reason.INVALID_VALUE, "The call has no request.")
                identify(context.invocation_metadata(), self._service.keys)  # it may have been revoked meanwhile
                request = await self._parse(handler, payload, tenant, memory)
                del payload
            except Exception as error:
                return self._refuse(context, error)
            ON_ADMISSION.set(lambda: memory.resize(0))  # from then on, --max-requests is the bound
            return await (handler.unary_stream or handler.unary_unary)(request, context)

    async def _serve_stream(self, handler: Any, context: Context, tenant: str) -> None:
        with Holding(self._memory, tenant) as memory:

            async def requests() -> AsyncIterator[Any]:
                while isinstance(payload := await context.read(), bytes):
                    _hold(memory, payload)  # the method keeps its last request
                    request = _deserialize(handler, payload)
                    del payload
                    yield request

            try:
                if isinstance(outcome := handler.stream_stream(requests(), context), Awaitable):
                    await outcome
                    return
                async with aclosing(outcome) as responses:
                    async for response in responses:
                        await context.write(response)
            except RequestError as error:
                self._refuse(context, error)

    async def _parse(self, handler: Any, payload: bytes, tenant: str, memory: Holding) -> Any:
        if len(payload) <= _SMALL_BYTES:
            return _deserialize(handler, payload)
        _hold(memory, payload)
        return await self._lane_of(tenant).run(lambda: _deserialize(handler, payload, self._service.limits))


def _deserialize(handler: Any, payload: bytes, limits: Limits | None = None) -> Any:
    try:
        if limits:
            require_size(payload, handler.request_deserializer.__self__.DESCRIPTOR, limits)
        return handler.request_deserializer(payload)
    except (DecodeError, IndexError):
        raise RequestError(Reason.INVALID_VALUE, "The request is not a valid protobuf message.") from None


def _hold(memory: Holding, payload: bytes) -> None:
    if not memory.resize(len(payload) if len(payload) > _SMALL_BYTES else 0):
        raise _overloaded("the memory for large requests")


def _overloaded(room: str) -> RequestError:
    return RequestError(Reason.OVERLOADED, f"This caller's share of {room} is taken. Try again.")
