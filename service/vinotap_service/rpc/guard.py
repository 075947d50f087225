"""Stands before every method, so that a new one cannot be left unguarded: checks the key, then the request's size."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from vinotap_service.errors import Reason, RequestError
from vinotap_service.rpc.calls import tenant_in
from vinotap_service.rpc.errors import Context, abort
from vinotap_service.serving.service import Service

_OPEN = "/grpc.health.v1.Health/"
_SMALL_BYTES = 64 * 1024
_FIELD_WEIGHT = 10  # against a token id
_VARINT, _FIXED_64, _DELIMITED = 0, 1, 2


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
        kind, limit = "unary_stream" if handler.response_streaming else "unary_unary", self._service.limits.max_values

        def parse(payload: bytes) -> Any:
            # Two bytes on the wire can be a message of a hundred in memory.
            if (
                len(payload) > _SMALL_BYTES
                and _count(payload, handler.request_deserializer.__self__.DESCRIPTOR, limit) > limit
            ):
                raise RequestError(Reason.LIMIT_EXCEEDED, f"The request has more than {limit} values (--max-values).")
            return handler.request_deserializer(payload)

        async def behave(payload: bytes, context: Context) -> Any:
            try:
                request = parse(payload) if len(payload) <= _SMALL_BYTES else await asyncio.to_thread(parse, payload)
            except (RequestError, DecodeError, IndexError) as error:
                malformed = RequestError(Reason.INVALID_VALUE, "The request is not a valid protobuf message.")
                await abort(context, error if isinstance(error, RequestError) else malformed, self._service.metrics)
            return await getattr(handler, kind)(request, context)

        return handler._replace(request_deserializer=None, **{kind: behave})


def _count(payload: bytes, root: Descriptor, limit: int) -> int:
    """The values in a message, without parsing it. It stops once past `limit`."""
    count, unread = 0, [(0, len(payload), root)]
    while unread and count <= limit:
        at, end, descriptor = unread.pop()
        while at < end and count <= limit:
            tag, at = _varint(payload, at)
            count += _FIELD_WEIGHT
            if tag & 7 == _VARINT:
                _, at = _varint(payload, at)
            elif tag & 7 != _DELIMITED:
                at += 8 if tag & 7 == _FIXED_64 else 4
            else:
                length, start = _varint(payload, at)
                at, field = start + length, descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    unread.append((start, at, field.message_type))
                elif field and field.type == FieldDescriptor.TYPE_INT32:  # packed, with up to 3 bytes to a token
                    count += length // 3
    return count


def _varint(payload: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (payload[at + index] & 0x7F) << 7 * index
        if payload[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
