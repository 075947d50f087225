"""The scanner that measures a request before it is parsed, against the protobuf library."""

from types import SimpleNamespace

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from tests.fuzz.cases import damaged, fuzz, text
from vinotap import VinotapError
from vinotap.limits import _measure, require_size
from vinotap.v1.embedding_pb2 import EmbedRequest, RerankRequest
from vinotap.v1.generation_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest

REQUESTS = [GenerateRequest, GenerateRequest, TokenizeRequest, DetokenizeRequest, EmbedRequest, RerankRequest]
LIMITS = SimpleNamespace(max_values=1_000_000, max_text_mb=1)
GROUP = b"\xbb\x06\xbc\x06"  # an empty one, of the unknown field 103
UNKNOWN = [b"\xb8\x06\x80\x01", b"\xb9\x06" + bytes(8), b"\xba\x06\x02ab", b"\xbd\x06" + bytes(4), GROUP]
JUNK = [*UNKNOWN, b"\xbb\x06", b"\xbc\x06", b"\xff" * 9, *(bytes([byte]) for byte in range(256))]


def scalar(rng, field):
    numbers = [0, 1, 300, 2**31 - 1]
    kinds = {Field.TYPE_STRING: text(rng), Field.TYPE_BYTES: rng.randbytes(5), Field.TYPE_BOOL: True}
    return kinds.get(field.type, rng.choice([*numbers, -1] if field.type == Field.TYPE_INT32 else numbers))


def filled(rng, message, depth=4):
    fields = list(message.DESCRIPTOR.fields)
    for field in rng.sample(fields, rng.randint(0, min(len(fields), 3 * depth))):
        holder, inner = getattr(message, field.name), field.message_type
        for _ in range(rng.randint(1, 3)):
            if inner and inner.GetOptions().map_entry:
                key, value = (scalar(rng, one) for one in inner.fields)
                if inner.fields[1].message_type:
                    filled(rng, holder[key], depth - 1)
                else:
                    holder[key] = value
            elif inner:
                filled(rng, holder.add() if field.is_repeated else holder, depth - 1)
            elif field.is_repeated:
                holder.append(scalar(rng, field))
            else:
                setattr(message, field.name, scalar(rng, field))
    return message


def contents(message):
    """How many values the parsed message holds, and its bytes of text."""
    values = size = 0
    for field, held in message.ListFields():
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        for one in [*held, *held.values()] if is_map else held if field.is_repeated else [held]:
            inner = contents(one) if hasattr(one, "ListFields") else (0, 0)
            is_text = isinstance(one, str) and field.name != "url"
            values, size = values + 1 + inner[0], size + inner[1] + (len(one.encode()) if is_text else 0)
    return values, size


def test_it_finds_all_the_text_of_a_valid_request():
    def check(request):
        values, size = contents(request)
        measured = _measure(request.SerializeToString(), request.DESCRIPTOR, 10**9)
        assert (measured[0] >= values / 3, measured[1]) == (True, size)
        return size

    assert sum(fuzz(300, lambda rng: filled(rng, rng.choice(REQUESTS)()), check)) > 1000


def test_it_refuses_damaged_bytes_or_measures_no_less_than_they_parse_to():
    def make(rng):
        request = filled(rng, rng.choice(REQUESTS)())
        return type(request), rng.choice([b"", *UNKNOWN]) + damaged(rng, request.SerializeToString(), JUNK)

    def check(case):
        kind, payload = case
        try:
            values, size = contents(kind.FromString(payload))
        except DecodeError:
            values = size = None
        try:
            measured = _measure(payload, kind.DESCRIPTOR, 10**9)
        except DecodeError:
            assert values is None or any(byte & 7 == 3 for byte in payload), "only a group may be refused"
            return False
        assert values is None or (measured[0] >= values / 3 and measured[1] >= size)
        return values is not None

    assert set(fuzz(1500, make, check)) == {True, False}


def test_a_group_cannot_hide_the_rest_of_a_request():
    """The scanner took a group's tag for that of a 4-byte number, lost its place, and skipped the prompt."""
    prompt = GenerateRequest(prompt="a" * (2 << 20)).SerializeToString()
    skip = b"\xba\x06" + bytes([len(prompt) & 0x7F | 0x80, len(prompt) >> 7 & 0x7F | 0x80, 0x80, 0x01])
    payload = GROUP + b"\xb9\x06" + b"\x08\x00" + skip + prompt
    assert len(GenerateRequest.FromString(payload).prompt) == 2 << 20
    with pytest.raises(DecodeError):
        require_size(payload, GenerateRequest.DESCRIPTOR, LIMITS)


@pytest.mark.parametrize("payload", [b"\x80", b"\x08", b"\x0a", b"\x09\x00", b"\x0e\x00\x00\x00\x00"])
def test_bytes_that_are_cut_off_or_of_no_wire_type_are_a_decode_error(payload):
    with pytest.raises(DecodeError):
        require_size(payload, GenerateRequest.DESCRIPTOR, LIMITS)


def test_a_bias_for_a_whole_vocabulary_is_within_the_limit_and_an_endless_one_is_not():
    entry = GenerateRequest(logit_bias={200_000: 1.5}).SerializeToString()
    require_size(entry * 262_144, GenerateRequest.DESCRIPTOR, LIMITS)
    with pytest.raises(VinotapError, match="--max-values"):
        require_size(entry * 500_001, GenerateRequest.DESCRIPTOR, LIMITS)
