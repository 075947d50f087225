"""Embeddings, rankings and transcripts without a model: what the service is sent, and what becomes of its answer."""

import json

import cohere
import grpc
import ollama
import openai
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from openai.types import CreateEmbeddingResponse
from openai.types.audio import TranscriptionStreamEvent, TranscriptionVerbose
from pydantic import TypeAdapter

from tests.client.standins import ABSENT, StandIn, hosted, refuse
from tests.gateway import running
from tests.support.api import posted
from tests.support.servers import wait_for
from vinotap import metadata
from vinotap.v1 import status_pb2 as st
from vinotap.v1.embedding_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from vinotap.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse

VECTOR = [0.5, -0.25, 2**-20]
FILE = {"file": ("a.wav", b"Hi| ho")}
# For each route, its gRPC method and a request that works.
ROUTES = {
    "/v1/embeddings": ("Embed", {"json": {"input": "a"}}),
    "/api/embed": ("Embed", {"json": {"input": "a"}}),
    "/api/embeddings": ("Embed", {"json": {"prompt": "a"}}),
    "/v1/rerank": ("Rerank", {"json": {"query": "q", "documents": ["a"]}}),
    "/v2/rerank": ("Rerank", {"json": {"query": "q", "documents": ["a"]}}),
    "/v1/audio/transcriptions": ("Transcribe", {"files": FILE}),
    "/v1/audio/translations": ("Transcribe", {"files": FILE, "data": {"stream": "true"}}),
}
every_route = pytest.mark.parametrize("route", ROUTES)


class Tasks(StandIn):
    """Says that the text "long" was cut, and ranks the last document first."""

    def Embed(self, request, context):
        vectors = [{"values": VECTOR, "truncated": one.text == "long"} for one in request.inputs]
        return EmbedResponse(model=super().Embed(request, context).model, embeddings=vectors, prompt_tokens=9)

    def Rerank(self, request, context):
        results = [{"index": index, "score": index / 4} for index in reversed(range(len(request.documents)))]
        cut = [index for index, text in enumerate(request.documents) if text == "long"]
        return RerankResponse(model=super().Rerank(request, context).model, results=results, truncated=cut)


@pytest.fixture
def service(rig):
    tasks = {"a": st.TASK_GENERATE, "r": st.TASK_RERANK, "w": st.TASK_TRANSCRIBE}
    models = hosted("e", task=st.TASK_EMBED, dimensions=3), *(hosted(name, task=task) for name, task in tasks.items())
    rig.serve.append(Tasks(*models, hosted("unread", ABSENT)))
    return rig.serve[0]


@pytest.fixture
def http(rig, service):
    return rig.gateway()


@pytest.fixture
def sdk(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="k", max_retries=0)


def last(service, method):
    return service.seen(method)[-1][0]


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "inputs"),
    [
        ("a", [{"text": "a"}]),
        (["a", ""], [{"text": "a"}, {"text": ""}]),
        ([1, 2], [{"tokens": {"ids": [1, 2]}}]),
        ([[1], [2]], [{"tokens": {"ids": [1]}}, {"tokens": {"ids": [2]}}]),
    ],
)
def test_openais_inputs_and_encodings(sdk, service, given, inputs):
    for encoding in "float", openai.omit:  # by default the SDK asks for base64, and decodes it
        reply = sdk.embeddings.create(model="e", input=given, dimensions=3, encoding_format=encoding)
        assert [(one.index, one.embedding) for one in reply.data] == list(enumerate([VECTOR] * len(inputs)))
        assert last(service, "Embed") == EmbedRequest(model="e", inputs=inputs, dimensions=3, normalize=True)
        CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)
    assert isinstance(sdk.embeddings.create(model="e", input=given, encoding_format="base64").data[0].embedding, str)


@pytest.mark.parametrize("way", [{"truncate": True}, {"truncate_prompt_tokens": -1}])
def test_a_reply_says_which_inputs_were_cut(http, service, way):
    body = {"input": ["a", "long"], "input_type": "query", "normalize": False, "dimensions": None, "user": "u", **way}
    facts = http.post("/v1/embeddings", json=body).json()["vinotap"]
    assert (facts["truncated"], facts["warnings"]) == ([1], ["These inputs were too long, and were cut: 1."])
    sent = last(service, "Embed")
    assert (sent.truncate, sent.prompt_name, sent.normalize, sent.HasField("dimensions")) == (
        True,
        "query",
        False,
        False,
    )


def test_ollamas_two_routes(http, service):
    client = ollama.Client(str(http.base_url))
    reply = client.embed("e", ["a", "b"], dimensions=3, keep_alive="2m")
    assert (reply.model, reply.embeddings, reply.prompt_eval_count) == ("e", [VECTOR] * 2, 9)
    texts, shared = [{"text": "a"}, {"text": "b"}], {"model": "e", "truncate": True}
    assert last(service, "Embed") == EmbedRequest(
        inputs=texts, dimensions=3, normalize=True, keep_alive_seconds=120, **shared
    )
    assert client.embeddings("e", "a").embedding == VECTOR
    assert last(service, "Embed") == EmbedRequest(inputs=texts[:1], **shared)
    client.embed("e", "a", truncate=False)
    assert not last(service, "Embed").truncate


def test_ollamas_empty_input_loads_or_unloads(http, service):
    client = ollama.Client(str(http.base_url))
    assert client.embed("e", "").embeddings == client.embeddings("e", keep_alive=5).embedding == []
    assert http.post("/api/embed", json={"input": [], "keep_alive": 0}).json()["model"] == "e"
    calls = [(method, request.model) for method, request, _ in service.calls if "oad" in method or method == "Embed"]
    assert calls == [("LoadModel", "e"), ("LoadModel", "e"), ("UnloadModel", "e")]


def test_coheres_clients(http, service):
    first, second = (kind("k", base_url=str(http.base_url)) for kind in (cohere.Client, cohere.ClientV2))
    documents = ["a", {"text": "long", "url": "u"}]
    reply = first.rerank(model="r", query="q", documents=documents, top_n=2, return_documents=True)
    assert [(one.index, one.relevance_score, one.document.text) for one in reply.results] == [
        (1, 0.25, "long"),
        (0, 0, "a"),
    ]
    assert (reply.results[0].document.url, reply.meta.warnings) == (
        "u",
        ["These documents were too long, and were cut: 1."],
    )
    assert last(service, "Rerank") == RerankRequest(
        model="r", query="q", documents=["a", "long"], top_n=2, truncate=True
    )
    first.rerank(query="q", documents=[{"text": "b", "title": "a"}, {"text": "c"}], rank_fields=["title", "text"])
    assert last(service, "Rerank").documents == ["a\nb", "c"]
    reply = second.rerank(model="r", query="q", documents=["a"], max_tokens_per_doc=7, priority=2)
    assert (reply.results[0].dict(), "priority" in reply.meta.warnings[0]) == ({"index": 0, "relevance_score": 0}, True)
    assert last(service, "Rerank").max_tokens_per_document == 7
    with pytest.raises(cohere.NotFoundError) as caught:
        second.rerank(model="other", query="q", documents=["a"])
    assert "The names are" in caught.value.body["message"]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/rerank", {"query": "q", "documents": [{"text": "a", "image": "u"}]}, "image of a document"),
        ("/v1/rerank", {"query": "q", "documents": ["a"], "rank_fields": ["text", "titel"]}, "the field titel"),
        ("/api/embed", {"prompt": "a"}, "prompt has no effect"),
        ("/api/embeddings", {"input": "a"}, "input has no effect"),
    ],
)
def test_what_is_passed_over_is_named(http, route, body, words):
    assert words in http.post(route, json=body).json()["vinotap"]["warnings"][0]


def test_what_jinas_clients_read(http, service):
    body = {"model": "r", "query": "q", "documents": [{"text": "a"}], "truncation": False}
    reply = http.post("/v1/rerank", json=body).json()
    assert (reply["model"], reply["results"][0]["document"], reply["usage"]["total_tokens"]) == ("r", {"text": "a"}, 0)
    assert not last(service, "Rerank").truncate
    assert "document" not in http.post("/v1/rerank", json=body | {"return_documents": False}).json()["results"][0]
    assert "query" in http.post("/v1/rerank", json={}).json()["detail"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input: must be text"),
        ("/v1/embeddings", {"input": [2**40]}, "input: must be text"),
        ("/v1/embeddings", {"input": ["a"] * 5}, "input has 5 entries, and the limit is 4 (--max-inputs)"),
        ("/v1/embeddings", {"input": "a" * 2**21}, "--max-text-mb"),
        ("/v1/embeddings", {"encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"truncate_prompt_tokens": 8}, "truncate_prompt_tokens is supported only as -1"),
        ("/v1/embeddings", {"truncation_side": "left"}, "truncation_side is not supported"),
        ("/v1/embeddings", {"task": "retrieval.query"}, "task is not supported"),
        ("/v1/rerank", {"documents": [{"a": "b", "year": 1}], "rank_fields": ["a", "year"]}, "in the field year."),
        ("/api/embed", {"input": ["a"] * 5}, "--max-inputs"),
        ("/api/embed", {"input": [1]}, "input[0]"),
        ("/api/embed", {"keep_alive": "soon"}, "keep_alive"),
        ("/v1/rerank", {"documents": ["a"] * 5}, "documents has 5 entries"),
        ("/v1/rerank", {"documents": ["a", {"image": "u"}]}, "documents[1] needs text"),
        ("/v1/rerank", {"documents": ["a", None]}, "documents[1]: must be a string"),
        ("/v1/rerank", {"max_chunks_per_doc": 5}, "max_chunks_per_doc is not supported"),
        ("/v2/rerank", {"relevant_spans": {}}, "relevant_spans is not supported"),
    ],
)
def test_a_bad_body_is_refused_before_the_service(http, service, route, fields, words):
    method, request = ROUTES[route]
    assert words in str(refusal(http.post(route, json=request["json"] | fields)))
    assert not service.seen(method)


@pytest.mark.parametrize(
    ("route", "field", "ours"),
    [
        ("/v1/embeddings", "inputs[3]", "input[3]"),
        ("/v1/embeddings", "prompt_name", "input_type"),
        ("/api/embed", "inputs[3]", "input[3]"),
        ("/api/embeddings", "inputs[0]", "prompt"),
        ("/v2/rerank", "max_tokens_per_document", "max_tokens_per_doc"),
        ("/v1/audio/transcriptions", "audio", "file"),
        ("/v1/audio/translations", "audio", "file"),
    ],
)
def test_a_refusal_names_the_callers_field(rig, monkeypatch, route, field, ours):
    def blame(self, request, context):
        (detail := Any()).Pack(error_details_pb2.BadRequest(field_violations=[{"field": field}]))
        status = status_pb2.Status(code=3, message=f"{field} is bad audio.", details=[detail])
        context.abort_with_status(rpc_status.to_status(status))

    method, request = ROUTES[route]
    monkeypatch.setattr(StandIn, method, blame)
    rig.serve("m")
    error = refusal(rig.gateway().post(route, **request))
    assert error == f"{ours} is bad audio." or (error["message"], error["param"]) == (f"{ours} is bad audio.", ours)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on translations
def test_a_form_reaches_the_service(sdk, service):
    audio = b"\r\n--\r\n" * 400_000  # past the size at which a parser would write it to disk
    fields = {"model": "w", "prompt": "Zoë", "temperature": 0.5}
    sdk.audio.transcriptions.create(
        file=audio, language="de", chunking_strategy="auto", extra_body={"new": 1}, **fields
    )
    assert last(service, "Transcribe") == TranscribeRequest(audio=audio, language="de", **fields)
    assert sdk.audio.translations.create(file=b"Hi", **fields).text == "Hi"
    assert last(service, "Transcribe") == TranscribeRequest(audio=b"Hi", translate=True, **fields)


def test_each_format_of_a_transcript(sdk):
    def transcribe(form, **fields):
        return sdk.audio.transcriptions.create(
            model="w", file=b" Hi.| | <b>a\n\n--> & b", response_format=form, **fields
        )

    text = "Hi.  <b>a\n\n--> & b"
    assert (transcribe("json").text, transcribe("json").usage.seconds, transcribe("text")) == (text, 5491, text + "\n")
    first, third = "00:00:00,000 --> 00:30:30,250", "01:01:00,500 --> 01:31:30,750"
    assert transcribe("srt") == f"1\n{first}\nHi.\n\n2\n{third}\n<\u2060b>a --\u2060> & b\n\n"
    assert transcribe("vtt") == f"WEBVTT\n\n{first}\nHi.\n\n{third}\n&lt;b&gt;a --&gt; &amp; b\n\n".replace(",", ".")
    verbose = transcribe("verbose_json", timestamp_granularities=["segment"])
    TranscriptionVerbose.model_validate(verbose.to_dict(), strict=True)
    assert (verbose.text, verbose.language, verbose.duration) == (text, "english", 5490.75)
    assert [(one.id, one.start, one.end) for one in verbose.segments[:2]] == [(0, 0, 1830.25), (1, 1830.25, 3660.5)]


def test_a_transcript_streams_and_a_broken_one_fails(sdk):
    *deltas, done = events = list(sdk.audio.transcriptions.create(model="w", file=b" Hi| ho", stream=True))
    assert all(TypeAdapter(TranscriptionStreamEvent).validate_python(one.to_dict(), strict=True) for one in events)
    assert [(one.delta, one.start, one.end) for one in deltas] == [("Hi", 0, 1830.25), (" ho", 1830.25, 3660.5)]
    assert (done.type, done.text) == ("transcript.text.done", "Hi ho")
    with pytest.raises(openai.APIError, match="before its final event"):
        list(sdk.audio.transcriptions.create(model="w", file=b"Hi|!", stream=True))
    with pytest.raises(openai.InternalServerError, match="before its final event"):
        sdk.audio.transcriptions.create(model="w", file=b"Hi|!")


def test_a_format_without_room_for_warnings_has_them_in_a_header(rig, monkeypatch):
    told, warnings = ([f"{field} is cut off: \u2028\r\nSet-Cookie: a"] for field in ("audio", "file"))
    events = [TranscribeResponse(started={}), TranscribeResponse(done={"warnings": told})]
    monkeypatch.setattr(StandIn, "Transcribe", lambda *_: iter(events))
    rig.serve("w")
    http = rig.gateway()
    reply = http.post("/v1/audio/transcriptions", files=FILE, data={"response_format": "vtt"})
    assert (reply.text, json.loads(reply.headers["x-vinotap-warnings"])) == ("WEBVTT\n\n", warnings)
    assert http.post("/v1/audio/transcriptions", files=FILE).json()["vinotap"]["warnings"] == warnings


def test_a_bad_form_is_refused_before_the_service(http, service):
    def raw(content, kind="multipart/form-data; boundary=b"):
        return {"content": content, "headers": {"content-type": kind}}

    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nHi'
    fields = [
        ({"timestamp_granularities[]": ["segment", "word"]}, '"word" is not supported'),
        ({"include[]": "logprobs"}, "include is not supported"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy is not supported"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "cannot be streamed"),
        ({"temperature": "nan"}, "temperature"),
        ({"prompt": b"\xff"}, "prompt is not UTF-8"),
        ({"prompt": "a" * 2**21}, "--max-text-mb"),
        ({"x": ["1"] * 300}, "more than 256 fields"),
    ]
    for request, status, words in [
        *(({"files": FILE, "data": data}, 400, words) for data, words in fields),
        ({"files": {"model": (None, "w")}}, 400, "file: Field required"),
        ({"files": {"file": (None, "a.wav")}}, 400, "one uploaded file"),
        ({"files": [*FILE.items()] * 2}, 400, "one uploaded file"),
        ({"files": {"file": bytes(9 * 2**20)}}, 413, "--max-request-mb"),
        ({"json": {"file": "a"}}, 415, "multipart/form-data"),
        (raw(part), 400, "cut off"),
        (raw(b""), 400, "cut off"),
        (raw(b"--b\r\n: \r\n\r\n"), 400, "not a valid form"),
        (raw(part, "multipart/form-data"), 400, "boundary"),
    ]:
        assert words in refusal(http.post("/v1/audio/transcriptions", **request), status)["message"]
    assert not service.seen("Transcribe")
    assert http.post("/v1/audio/transcriptions", files=FILE, data={"temperature": ""}).json()["text"] == "Hi ho"


def test_only_an_allowed_page_may_send_a_form(rig, service, monkeypatch):
    monkeypatch.setitem(running.OPTIONS, "cors_origin", ("https://friend.example",))
    http = rig.gateway()
    origins = {"https://friend.example": 200, str(http.base_url): 200, "https://other.example": 403, "null": 403}
    for origin, status in origins.items():
        assert http.post("/v1/audio/transcriptions", files=FILE, headers={"origin": origin}).status_code == status
    assert len(service.seen("Transcribe")) == 2


@every_route
def test_the_key_the_tenant_and_the_requests_id_hold(rig, service, route):
    http, (method, request) = rig.gateway(keys=["k"]), ROUTES[route]
    assert "API key" in str(refusal(http.post(route, **request), 401))
    reply = http.post(route, **request, headers=(headers := {"authorization": "Bearer k", "x-request-id": "mine"}))
    [(_, given)] = service.seen(method)
    assert (reply.status_code, reply.headers["x-request-id"]) == (200, "mine")
    assert given.items() >= {**headers, metadata.TENANT: "k"}.items()
    wait_for(lambda: f'route="{route}",status="200"}} 1.0' in http.get("/metrics", headers=headers).text)


@every_route
def test_a_deadline_or_a_caller_that_leaves_ends_the_call(rig, monkeypatch, route):
    (method, request), calls = ROUTES[route], []

    def hang(self, request, context):
        calls.append(context)
        wait_for(lambda: not context.is_active())
        context.abort(grpc.StatusCode.INTERNAL, "Nobody reads this.")

    monkeypatch.setattr(StandIn, method, hang)
    rig.serve("m")
    http = rig.gateway()
    with posted(http, route, **request, headers={"x-deadline-ms": "1e300"}):
        assert wait_for(lambda: calls)[0].time_remaining() > 3600
    wait_for(lambda: not calls[0].is_active())
    assert "deadline passed" in str(refusal(http.post(route, **request, headers={"x-deadline-ms": "100"}), 504))
    for value in "soon", "0", "nan", "inf":
        assert "x-deadline-ms" in str(refusal(http.post(route, **request, headers={"x-deadline-ms": value})))


def test_a_service_from_before_these_tasks_is_a_400(rig):
    rig.serve("a", older=True)
    assert refusal(rig.gateway().post("/v1/embeddings", json={"input": "a"}))["code"] == "unimplemented"


def test_the_lists_tell_each_models_task(http):
    tasks = {"e": "embed", "a": "generate", "r": "rerank", "w": "transcribe", "unread": None}
    listed = {one["id"]: one for one in http.get("/v1/models").json()["data"]}
    assert ({name: listed[name]["task"] for name in tasks}, listed["e"]["dimensions"]) == (tasks, 3)
    for models in http.get("/health").json()["models"], http.get("/pool/status").json()["replicas"][0]["models"]:
        assert {one["name"]: one["task"] for one in models} == tasks
    tags = {one["name"]: one["capabilities"] for one in http.get("/api/tags").json()["models"]}
    assert [tags[name] for name in tasks] == [["embedding"], ["completion"], ["reranking"], ["transcription"], []]
    shown = ollama.Client(str(http.base_url)).show("e")
    assert (shown.capabilities, shown.modelinfo["llama.embedding_length"]) == (["embedding"], 3)
    types = {one["key"]: one["type"] for one in http.get("/api/v1/models").json()["models"]}
    assert (types["e"], types["a"], http.get("/props").json()["model_alias"]) == ("embedding", "llm", "a")
    assert "multipart/form-data" in str(http.get("/openapi.json").json()["paths"]["/v1/audio/transcriptions"])


@pytest.mark.parametrize("is_known", [True, False])
def test_showing_an_embedding_model_that_was_never_loaded_loads_it(rig, monkeypatch, is_known):
    def embed(self, request, context):
        self.models[1] = hosted("e", task=st.TASK_EMBED, dimensions=3)
        return EmbedResponse()

    monkeypatch.setattr(StandIn, "Embed", embed)
    monkeypatch.setattr(
        StandIn, "Tokenize", lambda *given: refuse(given[-1], grpc.StatusCode.INVALID_ARGUMENT, "UNSUPPORTED", "No.")
    )
    rig.serve("a", unloaded := hosted("e", ABSENT))
    unloaded.model.task = st.TASK_EMBED if is_known else st.TASK_UNSPECIFIED
    assert rig.gateway().post("/api/show", json={"model": "e"}).json()["model_info"]["llama.embedding_length"] == 3
