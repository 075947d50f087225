import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import vinotap
from vinotap.v1 import generation_pb2, generation_pb2_grpc


class Truncating(generation_pb2_grpc.GenerationServiceServicer):
    """What a proxy can make of a broken stream: an OK status, and no final event."""

    def Generate(self, request, context):
        yield generation_pb2.GenerateResponse(text="|".join(request.stop))


@pytest.fixture
def target():
    server = grpc.server(ThreadPoolExecutor(1))
    generation_pb2_grpc.add_GenerationServiceServicer_to_server(Truncating(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0)


def test_a_stream_without_its_final_event_has_failed(target):
    async def read():
        async with vinotap.AsyncClient(target) as client:
            return [event async for event in client.generate("Hi")]

    with vinotap.Client(target) as client, pytest.raises(vinotap.VinotapError, match="before its final event"):
        list(client.generate("Hi"))
    with pytest.raises(vinotap.VinotapError, match="before its final event"):
        asyncio.run(read())


def test_one_stop_string_is_not_taken_for_a_list_of_letters(target):
    with vinotap.Client(target) as client:
        assert next(client.generate("Hi", stop="END")).text == "END"
