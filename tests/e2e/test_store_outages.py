"""A real server loses no acknowledged turn and keeps no failed one, while its store's disk is full or Valkey pauses."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import grpc
import pytest

from tests.support.api import RefusalError, chat_events, error_of, turns_of
from tests.support.outages import PausingValkey, SmallDisk
from tests.support.servers import Server, wait_for
from vinotap import VinotapError, user
from vinotap.v1 import generation_pb2_grpc, response_pb2
from vinotap.v1.generation_pb2 import GenerateRequest

pytestmark = pytest.mark.slow

HELLO = {"message": "Hi " * 100, "max_new_tokens": 2}


class Callers:
    """Each goes on writing in its own way, and notes what it was told."""

    def __init__(self, server):
        self.server = server
        self.acknowledged = {way: [] for way in ("chat", "grpc", "response")}
        self.refused = {way: {} for way in self.acknowledged}

    @contextmanager
    def talking(self):
        def talk(way):
            for name in map(str, itertools.count()):
                if done.wait(0.02):
                    return
                if code := getattr(self, f"_{way}")(name):
                    self.refused[way][name] = code
                else:
                    self.acknowledged[way].append(name)

        done = Event()
        with ThreadPoolExecutor(3) as pool:
            running = [pool.submit(talk, way) for way in self.acknowledged]
            try:
                yield self
            finally:
                done.set()
        for one in running:
            one.result()

    def wait_for_more(self, outcomes):
        before = {way: len(found) for way, found in outcomes.items()}
        wait_for(lambda: all(len(outcomes[way]) >= count + 2 for way, count in before.items()))

    def assert_the_store_has_just_what_was_acknowledged(self, server):
        for way in ("chat", "grpc"):
            assert [turn.messages[0].content[0].text for turn in turns_of(server, way)] == self.acknowledged[way]
        for name in self.acknowledged["response"]:
            assert server.client.response(name).input == name.encode() * 3000
        for name in self.refused["response"]:
            assert error_of(server.client.response, name).reason == "NOT_FOUND"

    def _chat(self, name):
        try:
            return chat_events(self.server, name, session_id="chat", max_new_tokens=2)[-1].get("code")
        except RefusalError as error:
            return error.code

    def _grpc(self, name):
        """With no turn_id, which the Python client would add."""
        request = GenerateRequest(messages=[user(name)], conversation_id="grpc", max_tokens=2)
        with grpc.insecure_channel(self.server.target, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                list(generation_pb2_grpc.GenerationServiceStub(channel).Generate(request))
            except grpc.RpcError as error:
                return error.code().name
        return None

    def _response(self, name):
        try:
            return self.server.client.store_response(response_pb2.StoredResponse(id=name, input=name.encode() * 3000))
        except VinotapError as error:
            return error.reason

    def codes(self):
        return {code.upper() for refused in self.refused.values() for code in refused.values()}


def test_a_disk_that_fills_and_is_freed(tiny_export, tmp_path):
    with SmallDisk(tmp_path / "disk", 16) as disk:
        flags = tiny_export, "--data-dir", disk.path / "data"
        with Server(*flags) as server, (callers := Callers(server.ready())).talking():
            chat_events(server, "Hi", session_id="spare", turn_id="one")
            callers.wait_for_more(callers.acknowledged)
            wait_for(lambda: disk.fill() or all(callers.refused.values()))
            disk.free()
            callers.wait_for_more(callers.acknowledged)
            wait_for(lambda: disk.fill() or server.http.post("/chat", json=HELLO).is_error)
        assert callers.codes() == {"STORE_FULL", "RESOURCE_EXHAUSTED"}
        disk.fill()
        with Server(*flags) as server:
            callers.assert_the_store_has_just_what_was_acknowledged(server.ready())
            assert "disk is full" in server.http.post("/chat", json=HELLO).json()["error"]["message"]
            assert chat_events(server, "Hi", session_id="spare", turn_id="one")[-1]["repeated"]
            unstored = server.http.post("/v1/responses", json={"input": "Hi " * 100, "max_output_tokens": 16}).json()
            assert server.http.get(f"/v1/responses/{unstored['id']}").is_success == unstored["store"]
            assert server.client.delete_conversation("spare")
            disk.free()
            assert chat_events(server, "Hi", session_id="spare")[-1]["turn"] == 1
            server.assert_serving()


def test_a_valkey_that_pauses_for_30_seconds(tiny_export, tmp_path):
    with PausingValkey(tmp_path) as valkey, Server(tiny_export, "--store", valkey.url) as server:
        with (callers := Callers(server.ready())).talking():
            callers.wait_for_more(callers.acknowledged)
            valkey.freeze()
            thaw_at = time.monotonic() + 30
            while time.monotonic() < thaw_at:
                stats = server.http.get("/stats").json()
                assert (stats["replicas"], stats["totals"]["live_conversations"]) == (1, None)
                assert server.client.generate_unary("Hello", max_tokens=1).usage.completion_tokens == 1
            valkey.thaw()
            callers.wait_for_more(callers.acknowledged)
        assert callers.codes() <= {"STORE_UNAVAILABLE", "UNAVAILABLE"}
        callers.assert_the_store_has_just_what_was_acknowledged(server)
        assert server.http.get("/stats").json()["totals"]["live_conversations"] == 2
        server.assert_serving()
