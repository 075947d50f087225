"""Stands before every method, so that a new one cannot be left unguarded: checks the key, then the request's size."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from vinotap.limits import require_size
from vinotap_service.errors import Reason, RequestError
from vinotap_service.host.service import Service
from vinotap_service.rpc.calls import identify, refuse
from vinotap_service.rpc.errors import Context
from vinotap_service.tasks.model import Caller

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
            identify(details.invocation_metadata, self._service.keys)
        except RequestError as error:
            return self._refusing(error)
        return handler if handler.request_streaming else self._bounded(handler)

    def _refusing(self, error: RequestError) -> Any:
        async def behave(requests: object, context: Context) -> None:
            refuse(context, error, self._service, Caller())

        return grpc.stream_stream_rpc_method_handler(behave)  # as a stream, the request is never read

    def _bounded(self, handler: Any) -> Any:
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        def parse(payload: bytes) -> Any:
            try:
                if len(payload) > _SMALL_BYTES:
                    require_size(payload, handler.request_deserializer.__self__.DESCRIPTOR, self._service.limits)
                return handler.request_deserializer(payload)
            except (DecodeError, IndexError):
                raise RequestError(Reason.INVALID_VALUE, "The request is not a valid protobuf message.") from None

        async def behave(payload: bytes, context: Context) -> Any:
            try:
                identify(context.invocation_metadata(), self._service.keys)  # it may have been revoked meanwhile
                request = parse(payload) if len(payload) <= _SMALL_BYTES else await asyncio.to_thread(parse, payload)
            except Exception as error:
                refuse(context, error, self._service, Caller())
                return None
            return await getattr(handler, kind)(request, context)

        return handler._replace(request_deserializer=None, **{kind: behave})
