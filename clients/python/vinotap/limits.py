"""The limits on a request's size. The service enforces them, and a gateway runs the same checks to refuse early."""

from typing import Protocol

import grpc
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from vinotap.errors import VinotapError
from vinotap.v1.embedding_pb2 import EmbedRequest, RerankRequest
from vinotap.v1.generation_pb2 import GenerateRequest, TokenizeRequest

MIB = 1024 * 1024

_FIELD_WEIGHT = 10  # against a token id
_BIAS, _BIAS_WEIGHT = "vinotap.v1.GenerateRequest.logit_bias", 2  # so that a whole vocabulary fits
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type. The others are groups, which proto3 does not have
_FILE_URLS = ("vinotap.v1.Image.url", "vinotap.v1.Document.url", "vinotap.v1.Audio.url")  # a data URI is not text


class Limits(Protocol):
    """Each is the flag of the same name."""

    @property
    def max_values(self) -> int: ...
    @property
    def max_text_mb(self) -> int: ...
    @property
    def max_messages(self) -> int: ...
    @property
    def max_images(self) -> int: ...
    @property
    def max_tools(self) -> int: ...
    @property
    def max_stop_strings(self) -> int: ...
    @property
    def max_inputs(self) -> int: ...


def require_counts(request: GenerateRequest | TokenizeRequest | EmbedRequest | RerankRequest, limits: Limits) -> None:
    if isinstance(request, EmbedRequest | RerankRequest):
        field = "inputs" if isinstance(request, EmbedRequest) else "documents"
        _require_at_most(field, len(getattr(request, field)), "entries", "max_inputs", limits)
        return
    for field, name in ("messages", "max_messages"), ("tools", "max_tools"), ("stop", "max_stop_strings"):
        _require_at_most(field, len(getattr(request, field, ())), "entries", name, limits)
    images = sum(part.HasField("image") for message in request.messages for part in message.content)
    _require_at_most("messages", images, "pictures", "max_images", limits)


def require_size(payload: bytes, root: Descriptor, limits: Limits) -> None:
    """Measures a serialized message without parsing it: two bytes on the wire can take a hundred in memory."""
    values, text = _measure(payload, root, limits.max_values)
    if values > limits.max_values:
        raise too_many_values(limits)
    if text > limits.max_text_mb * MIB:
        raise _exceeded(f"The request has more than {limits.max_text_mb} MiB of text (--max-text-mb).")


def too_many_values(limits: Limits) -> VinotapError:
    return _exceeded(f"The request has more than {limits.max_values} values (--max-values).")


def _require_at_most(field: str, count: int, unit: str, name: str, limits: Limits) -> None:
    if count > (limit := getattr(limits, name)):
        raise _exceeded(f"{field} has {count} {unit}, and the limit is {limit} (--{name.replace('_', '-')}).", field)


def _exceeded(message: str, field: str | None = None) -> VinotapError:
    return VinotapError(message, grpc.StatusCode.INVALID_ARGUMENT, "LIMIT_EXCEEDED", field)


def _measure(payload: bytes, root: Descriptor, most_values: int) -> tuple[int, int]:
    """Its values, and its bytes of text. It stops once past `most_values`."""
    values, text, unread = 0, 0, [(0, len(payload), root)]
    while unread and values <= most_values:
        at, end, descriptor = unread.pop()
        while at < end and values <= most_values:
            tag, at = _varint(payload, at)
            values += _FIELD_WEIGHT
            if tag & 7 == _VARINT:
                _, at = _varint(payload, at)
            elif tag & 7 != _DELIMITED:
                if tag & 7 not in _FIXED_BYTES or (at := at + _FIXED_BYTES[tag & 7]) > end:
                    raise DecodeError
            else:
                length, start = _varint(payload, at)
                if (at := start + length) > end:
                    raise DecodeError
                if not (field := descriptor.fields_by_number.get(tag >> 3)):
                    continue
                if field.full_name == _BIAS:
                    values += _BIAS_WEIGHT - _FIELD_WEIGHT
                elif field.message_type:
                    unread.append((start, at, field.message_type))
                elif field.type == FieldDescriptor.TYPE_INT32:  # packed, with up to 3 bytes to a token
                    values += length // 3
                elif field.type == FieldDescriptor.TYPE_STRING and field.full_name not in _FILE_URLS:
                    text += length
    return values, text


def _varint(payload: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(payload[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
