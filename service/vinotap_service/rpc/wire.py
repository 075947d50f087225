"""Measures a protobuf message without parsing it: two bytes on the wire can be a message of a hundred in memory."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from vinotap_service.errors import Reason, RequestError
from vinotap_service.limits import MIB, Limits

_FIELD_WEIGHT = 10  # against a token id
_VARINT, _FIXED_64, _DELIMITED = 0, 1, 2
_PICTURE_URL = "vinotap.v1.Image.url"


def require_within(payload: bytes, root: Descriptor, limits: Limits) -> None:
    values, text = _measure(payload, root, limits.max_values)
    if values > limits.max_values:
        message = f"The request has more than {limits.max_values} values (--max-values)."
        raise RequestError(Reason.LIMIT_EXCEEDED, message)
    if text > limits.max_text_mb * MIB:
        message = f"The request has more than {limits.max_text_mb} MiB of text (--max-text-mb)."
        raise RequestError(Reason.LIMIT_EXCEEDED, message)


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
                at += 8 if tag & 7 == _FIXED_64 else 4
            else:
                length, start = _varint(payload, at)
                if (at := start + length) > end:
                    raise DecodeError
                if not (field := descriptor.fields_by_number.get(tag >> 3)):
                    continue
                if field.message_type:
                    unread.append((start, at, field.message_type))
                elif field.type == FieldDescriptor.TYPE_INT32:  # packed, with up to 3 bytes to a token
                    values += length // 3
                elif field.type == FieldDescriptor.TYPE_STRING and field.full_name != _PICTURE_URL:
                    text += length
    return values, text


def _varint(payload: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (payload[at + index] & 0x7F) << 7 * index
        if payload[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
