"""Stands before every method, so that a new one cannot be left unguarded: checks the key, then the request's size."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from vinotap import VinotapError
from vinotap.limits import require_size
from vinotap_service.errors import Reason, RequestError
from vinotap_service.limits import MIB
from vinotap_service.rpc.calls import tenant_in
from vinotap_service.rpc.errors import Context, abort
from vinotap_service.serving.service import Service

_OPEN = "/grpc.health.v1.Health/"
_SMALL_BYTES = 64 * 1024
_COLLECT_AFTER_BYTES = 16 * MIB
_UNWINDING_SECONDS = 0.1


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._uncollected = 0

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
                require_size(payload, handler.request_deserializer.__self__.DESCRIPTOR, self._service.limits)
            return handler.request_deserializer(payload)

        async def behave(payload: bytes, context: Context) -> Any:
            try:
                request = parse(payload) if len(payload) <= _SMALL_BYTES else await asyncio.to_thread(parse, payload)
            except VinotapError as error:
                await abort(context, RequestError(Reason[error.reason], error.message), self._service.metrics)
            except (DecodeError, IndexError):
                malformed = RequestError(Reason.INVALID_VALUE, "The request is not a valid protobuf message.")
                await abort(context, malformed, self._service.metrics)
            return await getattr(handler, kind)(request, context)

        async def behave_and_let_go(payload: bytes, context: Context) -> Any:
            try:
                return await behave(payload, context)
            except BaseException as error:
                self._uncollected += len(payload)
                if self._uncollected > _COLLECT_AFTER_BYTES:  # Python's own schedule counts objects, not bytes
                    self._uncollected = 0
                    asyncio.get_running_loop().call_later(_UNWINDING_SECONDS, gc.collect)
                del payload
                _drop_tracebacks(error)
                raise

        return handler._replace(request_deserializer=None, **{kind: behave_and_let_go})


def _drop_tracebacks(error: BaseException | None) -> None:
    """gRPC keeps a failure in a cycle, and its frames would keep every copy of a large request until a collection."""
    while error:
        error.__traceback__, error = None, error.__context__
