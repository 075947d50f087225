"""Requests that could hurt other callers. Each sender takes `(server, key, stop)`, repeats its input until `stop` is
set, and then leaves. An answer other than a reply or a clear refusal is raised."""

import json
import struct
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import grpc

from vinotap import assistant, image, tool, user
from vinotap.v1 import embedding_pb2, embedding_pb2_grpc, generation_pb2_grpc, message_pb2
from vinotap.v1 import generation_pb2 as pb

_PATIENCE_SECONDS = 3  # after which a call is abandoned
_PAUSE_SECONDS = 0.05  # between a caller's calls, so that the senders themselves leave the server some CPU
_CLEAR = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.CANCELLED
_HI = [user("Hi")]


def pattern_schema(count=1000):
    """No cache has it."""
    mark = uuid.uuid4().hex[:8]
    return {"type": "object", "patternProperties": {f"^{mark}{n}_[a-z]+$": {"type": "integer"} for n in range(count)}}


@cache
def blank_png(width, height):
    """A whole file, of one bit a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), bytes((1 + (width + 7) // 8) * height)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def unpaired_results(count=4000):
    """A chat whose calls and results have no ids, and whose results come in the reverse order."""
    calls = [message_pb2.ToolCall(name=f"f{n}", arguments="{}") for n in range(count)]
    results = [message_pb2.Message(role="ROLE_TOOL", name=one.name, content=[{"text": "1"}]) for one in calls[::-1]]
    return [*_HI, assistant(tool_calls=calls), *results]


def huge_reply():
    prompts = [pb.Prompt(text=f"{n}" + " word" * 200) for n in range(256)]
    return pb.GenerateRequest(prompts=prompts, echo=True, logprobs=True, top_logprobs=20, n=16, max_tokens=1)


def slow_schemas(server, key, stop):
    _generate(server, key, stop, lambda: _short(output_format={"json_schema": json.dumps(pattern_schema())}), 8)


def slow_tools(server, key, stop):
    _generate(server, key, stop, lambda: _short(tools=[tool("f", "", pattern_schema(), strict=True)]), 8)


def slow_regexes(server, key, stop):
    def make():
        return _short(output_format={"regex": "|".join(rf"\p{{L}}{{9}}{uuid.uuid4().hex}" for _ in range(3000))})

    _generate(server, key, stop, make, 8)


def huge_texts(server, key, stop):
    """Runs of spaces have few tokens, so the whole text must be read."""
    request = pb.TokenizeRequest(prompt=" " * 8_000_000)
    _repeat(server, key, stop, lambda channel: _stub(channel).Tokenize.future(request), 8)


def huge_texts_to_embed(server, key, stop):
    """The server needs an embedding model."""
    request = embedding_pb2.EmbedRequest(inputs=[pb.Prompt(text=" " * 8_000_000 + "a")], truncate=True)
    _repeat(
        server, key, stop, lambda channel: embedding_pb2_grpc.EmbeddingServiceStub(channel).Embed.future(request), 8
    )


def huge_token_lists(server, key, stop):
    request = pb.DetokenizeRequest(token_ids=[300] * 262_144)
    _repeat(server, key, stop, lambda channel: _stub(channel).Detokenize.future(request), 2)


def thin_pictures(server, key, stop):
    """The server needs a vision model."""
    _generate(server, key, stop, lambda: _with_picture(40_000_000, 1), 4)


def huge_pictures(server, key, stop):
    """Just within --max-image-megapixels. Only their tokens are asked for, so that the engine has no part in it."""

    def start(channel):
        return _stub(channel).Tokenize.future(pb.TokenizeRequest(messages=_with_picture(11_000, 11_000).messages))

    _repeat(server, key, stop, start, 4)


def huge_replies(server, key, stop):
    request = huge_reply()
    _generate(server, key, stop, lambda: request)


def huge_streams(server, key, stop):
    """They are never read."""
    request = huge_reply()
    _repeat(server, key, stop, lambda channel: _stub(channel).Generate(request), 2)


def many_tool_results(server, key, stop):
    request = pb.GenerateRequest(messages=unpaired_results(), max_tokens=1)
    _generate(server, key, stop, lambda: request, 2)


def many_choices(server, key, stop):
    _generate(server, key, stop, lambda: _short(output_format={"choice": {"values": _new_words(3000)}}))


def whole_vocabulary_bias(server, key, stop):
    """The model needs at least SmolLM2's 49,152 tokens."""
    request = _short(logit_bias=dict.fromkeys(range(49_152), 0.5))
    _generate(server, key, stop, lambda: request)


def _short(**fields):
    return pb.GenerateRequest(messages=_HI, max_tokens=8, **fields)


def _with_picture(width, height):
    file = blank_png(width, height) + uuid.uuid4().bytes  # which no cache has
    return pb.GenerateRequest(messages=[user(image(file, "low"))], max_tokens=1)


def _new_words(count):
    return [uuid.uuid4().hex[:12] for _ in range(count)]


def _stub(channel):
    return generation_pb2_grpc.GenerationServiceStub(channel)


def _generate(server, key, stop, make, callers=1):
    def start(channel):
        return _stub(channel).GenerateUnary.future(pb.GenerateUnaryRequest(request=make()))

    _repeat(server, key, stop, start, callers)


class _WithKey(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, key):
        self._metadata = [("authorization", f"Bearer {key}")] if key else []

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_unary_unary


def _repeat(server, key, stop: threading.Event, start, callers):
    """`start` begins a call on a channel."""

    def call_again_and_again(channel):
        while not stop.wait(_PAUSE_SECONDS):
            call, began = start(channel), time.monotonic()
            while not (call.done() or stop.wait(0.02) or time.monotonic() > began + _PATIENCE_SECONDS):
                pass
            call.cancel()
            if call.code() not in (grpc.StatusCode.OK, *_CLEAR):
                raise AssertionError(f"{call.code().name}: {call.details()}")

    options = {"grpc.max_receive_message_length": -1, "grpc.enable_http_proxy": 0}
    with grpc.insecure_channel(server.target, list(options.items())) as plain, ThreadPoolExecutor(callers) as pool:
        list(pool.map(call_again_and_again, [grpc.intercept_channel(plain, _WithKey(key))] * callers))


SENDERS = (
    slow_schemas,
    slow_tools,
    slow_regexes,
    huge_texts,
    huge_texts_to_embed,
    huge_token_lists,
    thin_pictures,
    huge_pictures,
    huge_replies,
    huge_streams,
    many_tool_results,
    many_choices,
    whole_vocabulary_bias,
)
