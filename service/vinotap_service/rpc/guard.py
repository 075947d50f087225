"""Stands before every method, so that a new one cannot be left unguarded: checks the key, then the request's size."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from vinotap_service.errors import Reason, RequestError
from vinotap_service.rpc.calls import tenant_in
from vinotap_service.rpc.errors import Context, abort
from vinotap_service.rpc.wire import require_within
from vinotap_service.serving.service import Service

_OPEN = "/grpc.health.v1.Health/"
_SMALL_BYTES = 64 * 1024


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_OPEN):
            return handler
        try:
            tenant_in(details.invocation_metadata or (), self._service.keys)
        except RequestError as error:
            return self._refusing(error)
        return handler if handler.request_streaming else self._bounded(handler)

    def _refusing(self, error: RequestError) -> Any:
        async def refuse(requests: object, context: Context) -> None:
            await abort(context, error, self._service.metrics)

        return grpc.stream_stream_rpc_method_handler(refuse)  # as a stream, the request is never read

    def _bounded(self, handler: Any) -> Any:
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        def parse(payload: bytes) -> Any:
            if len(payload) > _SMALL_BYTES:
                require_within(payload, handler.request_deserializer.__self__.DESCRIPTOR, self._service.limits)
            return handler.request_deserializer(payload)

        async def behave(payload: bytes, context: Context) -> Any:
            try:
                request = parse(payload) if len(payload) <= _SMALL_BYTES else await asyncio.to_thread(parse, payload)
            except (RequestError, DecodeError, IndexError) as error:
                malformed = RequestError(Reason.INVALID_VALUE, "The request is not a valid protobuf message.")
                await abort(context, error if isinstance(error, RequestError) else malformed, self._service.metrics)
            return await getattr(handler, kind)(request, context)

        return handler._replace(request_deserializer=None, **{kind: behave})
