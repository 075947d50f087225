"""Both clients send each call to a replica that has its model."""

import asyncio
import inspect
import threading
import time

import grpc
import pytest

import vinotap
from tests.client.standins import ABSENT, FAILED, READY, StandIns, hosted
from tests.support.servers import wait_for
from vinotap import _routing, metadata
from vinotap.v1.generation_pb2 import AutocompleteRequest, GenerateRequest
from vinotap.v1.status_pb2 import TASK_EMBED, TASK_GENERATE, TASK_RERANK, TASK_TRANSCRIBE


class Blocking:
    """An AsyncClient behind the methods of Client."""

    def __init__(self, loop, client):
        self._loop, self._client = loop, client

    def __getattr__(self, name):
        async def call(*arguments, **options):
            if name == "autocomplete":
                arguments = [streamed(*arguments)]
            result = getattr(self._client, name)(*arguments, **options)
            if inspect.isasyncgen(result):
                return [event async for event in result]
            return await result if inspect.isawaitable(result) else Blocking(self._loop, result)

        return lambda *given, **named: asyncio.run_coroutine_threadsafe(call(*given, **named), self._loop).result()


async def streamed(requests):
    for request in requests:
        yield request


@pytest.fixture
def serve():
    with StandIns() as stand_ins:
        yield stand_ins


@pytest.fixture(params=["sync", "async"])
def connect(request, serve):
    loop, clients = asyncio.new_event_loop(), []
    (thread := threading.Thread(target=loop.run_forever)).start()

    def connect(*servers, **options):
        kind = vinotap.Client if request.param == "sync" else vinotap.AsyncClient

        async def make():  # an AsyncClient belongs to the loop that it is made in
            return kind([server.target for server in servers], **options)

        client = asyncio.run_coroutine_threadsafe(make(), loop).result()
        clients.append(client if request.param == "sync" else Blocking(loop, client))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.02), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def answer(client, model="", **options):
    return client.generate_unary("Hi", model=model, **options).model


def failure(call, *arguments, **options):
    with pytest.raises(vinotap.VinotapError) as caught:
        call(*arguments, **options)
    return caught.value


def test_each_name_gets_its_model(serve, connect):
    first, second = serve("a", hosted("b", aliases=["bee"])), serve("a:8b", "b")
    client = connect(first, second)
    meanings = {"": "a", ":entropy": "a", "a:latest": "a", "a:8b": "a:8b", "a:8b:rank12": "a:8b", "bee": "b", "b": "b"}
    for name, model in list(meanings.items()) * 2:
        assert answer(client, name) == model
        assert "".join(event.text for event in client.generate("Hi", model=name)) == model
    assert all(metadata.EXACT_MODEL in given for server in serve for _, given in server.seen("Generate"))
    assert {request.model for request, _ in second.seen("Generate")} <= {"a:8b", "a:8b:rank12", "b"}


def test_the_default_model_is_named_in_a_copy_of_the_request(serve, connect):
    client, request = connect(serve("a"), serve("b", "a")), GenerateRequest(prompt="Hi")
    assert {client.generate_unary(request).model for _ in range(4)} == {"a"}
    assert all(server.seen("Generate") for server in serve)
    assert request.model == ""


def test_every_call_with_a_model_is_routed(serve, connect):
    client = connect(serve("a", older=True), serve("bb", older=True))
    for name in ("a", "bb") * 2:
        assert bytes(client.tokenize("Hi", model=name)).decode() == client.detokenize([1], model=name) == name
        assert client.telemetry(model=name).picture_ms_per_token == len(name)
        assert [one.suggestion for one in client.autocomplete([AutocompleteRequest()] * 2, model=name)] == [name] * 2
        assert [one.suggestion for one in client.autocomplete([AutocompleteRequest(model=name)])] == [name]
    assert {request.model for request, _ in serve[1].seen("Autocomplete", "Tokenize", "Detokenize")} == {"bb"}


def test_an_unknown_name_lists_the_known_ones(serve, connect):
    error = failure(answer, connect(serve(hosted("a", aliases=["ay"])), serve("b")), "ab")
    assert (error.code, error.reason) == (grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND")
    assert "a, ay, b" in error.message
    assert not any(server.seen("Generate") for server in serve)


def test_with_one_model_any_name_is_served(serve, connect):
    client = connect(serve("a"), serve("a", older=True))
    assert {answer(client, "gpt-4") for _ in range(4)} == {"a"}
    for server in serve:
        assert [(one.model, metadata.EXACT_MODEL in given) for one, given in server.seen("Generate")] == [
            ("gpt-4", False)
        ] * 2


def test_a_single_address_gets_no_extra_call(serve, connect):
    client = connect(server := serve("a", "b"))
    assert answer(client, "b", keep_alive_seconds=5) == "b"
    assert failure(answer, client, "c").reason == "MODEL_NOT_FOUND"
    assert len(client.models()) == 4
    assert [method for method, *_ in server.calls] == ["Generate", "Generate", "ListModels"]
    assert server.calls[0][1].keep_alive_seconds == 5


def test_a_model_whose_replicas_are_down_is_unavailable(serve, connect, monkeypatch):
    monkeypatch.setattr(_routing, "_REFRESH_SECONDS", 0)
    client = connect(serve("a"), serve("b", older=True))
    assert answer(client, "b") == "b"
    serve[0].stop()
    for name in ("a", "", "a"):
        assert failure(answer, client, name).code is grpc.StatusCode.UNAVAILABLE
    assert [model.id for model in client.models()] == ["a", "b", "b:entropy"]
    assert [(one.model.id, one.state) for one in client.served_models()] == [("a", 0), ("b", READY)]
    assert len(serve[1].seen("Generate")) == 1


def test_a_replica_that_has_never_answered(serve, connect):
    (dead := serve("c")).stop()
    assert {answer(connect(dead, serve("a")), name) for name in ("", "gpt-4")} == {"a"}
    client = connect(dead, serve("a", "b"))
    assert failure(answer, client, "c").code is grpc.StatusCode.UNAVAILABLE
    assert failure(answer, connect(dead, dead)).code is grpc.StatusCode.UNAVAILABLE
    serve("c", port=dead.port)
    wait_for(lambda: len(client.served_models()) == 3)
    assert answer(client, "c") == "c"


@pytest.mark.parametrize("known", [True, False])
def test_a_frozen_replica_does_not_delay_other_models(serve, connect, monkeypatch, known):
    monkeypatch.setattr(_routing, "_REFRESH_SECONDS", 0.1)
    client = connect(serve("a"), frozen := serve("b"))
    assert not known or answer(client, "b") == "b"
    frozen.thawed.clear()
    began = time.monotonic()
    assert {answer(client, "a") for _ in range(20)} == {"a"}
    assert not known or len(client.models()) == 3
    assert time.monotonic() - began < 2.5
    assert failure(answer, client, "b", timeout=0.1).code is grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_model_that_moved_or_is_new_is_found_at_once(serve, connect):
    client = connect(first := serve("a"), second := serve("b"))
    assert answer(client, "a") == "a"
    first.models, second.models = second.models, first.models
    assert answer(client, "a") == "a"
    second.models.append(hosted("c"))
    assert answer(client, "c") == "c"


def test_an_idle_client_asks_again_before_it_trusts_any_name(serve, connect, monkeypatch):
    client = connect(serve("a"), second := serve("a"))
    assert answer(client, "b") == "a"
    second.models = [hosted("b")]
    monkeypatch.setattr(_routing, "_EXPIRY_SECONDS", 0)
    assert {answer(client, "b") for _ in range(2)} == {"b"}


@pytest.mark.parametrize("state", [ABSENT, FAILED])
def test_a_replica_with_the_model_loaded_is_preferred(serve, connect, state):
    client = connect(other := serve("a", hosted("b", state)), serve("b"))
    assert {answer(client, "b", affinity=str(index)) for index in range(6)} == {"b"}
    assert not other.seen("Generate")


def test_an_absent_model_is_loaded_on_one_replica(serve, connect):
    client = connect(serve("a", hosted("b", ABSENT)), serve("a", hosted("b", ABSENT)))
    assert {answer(client, "b") for _ in range(4)} == {"b"}
    assert sorted(len(server.seen("Generate")) for server in serve) == [0, 4]


def test_a_failed_model_leaves_its_replica_in_use_for_others(serve, connect):
    client = connect(first := serve("a", "b"), second := serve("a", "b"))
    client.models()
    first.models[1].state = FAILED
    assert [answer(client, name) for name in "bbbaaaa"] == list("bbbaaaa")
    assert [request.model for request, _ in first.seen("Generate")] == ["b", "a", "a"]
    second.models[1].state = FAILED
    assert failure(answer, client, "b").reason == "MODEL_FAILED"


def test_a_wrong_key_learns_no_names_and_hinders_nobody(serve, connect):
    stranger = connect(serve("a", key="k"), serve("b", key="k"))
    member = stranger.with_metadata({"authorization": "Bearer k"})
    for _ in range(2):
        assert {failure(answer, stranger, name).reason for name in "bc"} == {"INVALID_API_KEY"}
        assert failure(stranger.models).reason == failure(stranger.served_models).reason == "INVALID_API_KEY"
        assert answer(member, "b") == "b"


def test_the_lists_of_models_are_merged(serve, connect):
    client = connect(serve("a", hosted("b", ABSENT, ["bee"])), serve("b"), older := serve("c", older=True))
    listed = client.models()
    assert [model.id for model in listed] == ["a", "a:entropy", "b", "b:entropy", "c", "c:entropy"]
    assert all(model.context_length for model in listed)
    served = [(one.model.id, one.state, one.aliases) for one in client.served_models()]
    assert served == [("a", READY, []), ("b", READY, ["bee"]), ("c", READY, [])]
    assert [(one.model.id, one.state, one.pid) for one in connect(older).hosted_models()] == [("c", READY, 7)]
    assert [replica.target for replica in client.replicas("b")] == [server.target for server in serve[:2]]


def test_loading_and_unloading_reach_every_replica_that_has_the_model(serve, connect):
    client = connect(serve("a", "b"), serve("b"), serve("c", older=True))
    assert [one.state for one in client.unload_model("b")] == [ABSENT] * 2
    assert [one.state for one in client.load_model("b", 60)] == [READY] * 2
    assert [request.keep_alive_seconds for server in serve for request, _ in server.seen("LoadModel")] == [60, 60]
    assert failure(client.load_model, "c").code is grpc.StatusCode.UNIMPLEMENTED
    assert failure(client.unload_model, "d").reason == "MODEL_NOT_FOUND"
    serve[1].stop()
    assert len(client.unload_model("b")) == len(connect(serve[0]).load_model("b")) == 1
    serve[0].denies = True
    assert failure(client.load_model, "b").reason == "PERMISSION_DENIED"


def test_an_empty_name_means_the_first_model_with_the_task(serve, connect):
    encoders = serve(hosted("e", task=TASK_EMBED), hosted("unread", ABSENT), hosted("r", task=TASK_RERANK))
    client = connect(
        encoders, serve("a", older=True), serve(hosted("e2", task=TASK_EMBED), hosted("w", task=TASK_TRANSCRIBE))
    )
    for _ in range(3):
        assert answer(client) == answer(client, ":entropy") == bytes(client.tokenize("Hi")).decode() == "a"
        assert (client.embed("Hi").model, client.embed("Hi", model="e2").model) == ("e", "e2")
        assert client.rerank("Hi", ["Ho"]).model == "r"
        assert next(iter(client.transcribe(b"Hi"))).started.model == "w"


def test_a_task_that_a_model_lacks_names_the_models_of_all_replicas(serve, connect):
    (dead := serve("c")).stop()
    live = serve(hosted("a", task=TASK_GENERATE), hosted("e", task=TASK_EMBED)), serve(hosted("f", task=TASK_EMBED))
    error = failure(connect(*live, dead).embed, "Hi", model="a")
    assert (error.reason, error.field, error.message) == (
        "UNSUPPORTED",
        "model",
        "a cannot embed. These models can: e, f.",
    )
    assert failure(connect(*live).rerank, "Hi", ["Ho"]).reason == "UNSUPPORTED"
    assert failure(connect(*live, dead).rerank, "Hi", ["Ho"]).code is grpc.StatusCode.UNAVAILABLE
    assert not any(server.seen("Embed", "Rerank") for server in serve)


def test_a_model_whose_task_is_unknown_is_left_to_its_service(serve, connect):
    client = connect(serve("a"), unread := serve(hosted("e", ABSENT)))
    assert client.embed(["Hi", [1, 2]], dimensions=8).model == "e"
    [(request, _)] = unread.seen("Embed")
    assert (request.model, request.inputs[0].text, request.inputs[1].tokens.ids, request.dimensions) == (
        "",
        "Hi",
        [1, 2],
        8,
    )


def test_a_transcript_is_retried_only_before_its_first_segment(serve, connect):
    client = connect(*(serve(hosted("w", task=TASK_TRANSCRIBE)) for _ in range(2)))
    for recording, calls in (b"!", 2), (b"Hi|!", 3):
        assert failure(lambda audio: list(client.transcribe(audio)), recording).reason == "INCOMPLETE_STREAM"
        assert sum(len(server.seen("Transcribe")) for server in serve) == calls
    assert [event.WhichOneof("event") for event in client.transcribe(b"Hi| ho")] == [
        "started",
        "segment",
        "segment",
        "done",
    ]


def test_the_first_model_is_the_default_before_its_task_is_known(serve, connect):
    assert answer(connect(serve(hosted("a", ABSENT)), serve("b"))) == "a"
