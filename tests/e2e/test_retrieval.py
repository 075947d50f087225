"""One `vinotap serve` with keys and a model of every task, through the real clients."""

import base64
import re
import subprocess
import sys

import anthropic
import cohere
import numpy as np
import ollama
import openai
import pytest
from tokenizers import Tokenizer

import vinotap
from tests.support.api import error_of, posted, user
from tests.support.documents import pdf
from tests.support.models import PROSE
from tests.support.needs import ROOT
from tests.support.responses import create, input_items, text_of
from tests.support.servers import Server, wait_for
from tests.support.speech import SENTENCE, SPEECH_MODEL, sound_file, speak, spoken, words

MANUAL = (ROOT / "docs/retrieval.md").read_text()
CHAT, EMBEDDER, RERANKER = re.search("vinotap serve (.*)", MANUAL)[1].split()
KEY = "ann-key"
TEXTS = ["It rained all day.", "Oslo is the capital of Norway.", "Bread needs yeast."]
LONG = "word " * 600
CODE_QUESTION = "What is the code of the door?"
CODES = pdf("The code of the door is 1234.", "The code of the door is 4817.")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"ann:{KEY}")
    with Server(CHAT, EMBEDDER, RERANKER, SPEECH_MODEL, "--api-key-file", keys, "--temperature", 0) as server:
        server.stranger, server.client = server.client, server.client.with_metadata({"authorization": f"Bearer {KEY}"})
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready()


@pytest.fixture
def server(running):
    yield running
    running.assert_serving()


@pytest.fixture
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def as_text(data):
    return base64.b64encode(data).decode()


def work_for(task, much=False):
    """A route and a request for it. `much` is many seconds of work."""
    texts = [f"{index} {PROSE[:700]}" for index in range(2000 if much else 1)]
    match task:
        case "embed":
            return "/v1/embeddings", {"json": {"input": texts, "truncate": True}}
        case "rerank":
            return "/v2/rerank", {"json": {"query": "Why?", "documents": texts}}
    return "/v1/audio/transcriptions", {"files": {"file": sound_file(np.tile(speak(), 200 if much else 1))}}


every_task = pytest.mark.parametrize(
    ("task", "model"), [("embed", EMBEDDER), ("rerank", RERANKER), ("transcribe", SPEECH_MODEL)]
)


def test_the_lists_tell_each_models_task(server):
    shown = ollama.Client(server.url, headers=server.http.headers).show(EMBEDDER)
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 384)
    tasks = {CHAT: "generate", EMBEDDER: "embed", RERANKER: "rerank", SPEECH_MODEL: "transcribe"}
    assert {one["name"]: one["task"] for one in server.http.get("/health").json()["models"]} == tasks
    listed = server.http.get(f"/v1/models/{EMBEDDER}").json()
    assert (listed["task"], listed["dimensions"], listed["context_length"]) == ("embed", 384, 256)


def test_the_manuals_example_answers_from_a_folder_of_pdfs(server, tmp_path):
    files = {
        "building": ["The code of the front door is 1234.", "The code of the bicycle shed is 4817."],
        "people": ["Bicycles are repaired on Fridays.", "The dress code is casual.", "The cook is called Ingrid."],
        "python": [PROSE[start : start + 2000] for start in range(0, 8000, 2000)],
    }
    for name, pages in files.items():
        (tmp_path / f"{name}.pdf").write_bytes(pdf(*pages))
    [program] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    program = program.replace("http://localhost:8000", server.url).replace('"unused"', repr(KEY))
    for question, fact, source in [
        ("What is the code of the bicycle shed?", "4817", "building.pdf, page 2"),
        ("What is the name of the cook?", "Ingrid", "people.pdf, page 3"),
    ]:
        output = subprocess.check_output([sys.executable, "-c", program, tmp_path, question], text=True)
        answer, _, found = output.rpartition("Source: ")
        assert (fact in answer, found.strip()) == (True, source), output


def test_every_route_gives_the_vectors_of_grpc(server, sdk):
    def agree(vectors, expected):
        np.testing.assert_allclose(vectors, expected, atol=1e-6)

    expected = np.array([one.values for one in server.client.embed(TEXTS).embeddings])
    assert np.abs(expected[0] - expected[1]).max() > 0.05
    ids = [one.ids for one in map(Tokenizer.from_pretrained(EMBEDDER).encode, TEXTS)]
    for given, encoding in (TEXTS, "float"), (TEXTS, openai.omit), ([list(filter(None, one)) for one in ids], "float"):
        reply = sdk.embeddings.create(model=EMBEDDER, input=given, encoding_format=encoding)
        agree([one.embedding for one in reply.data], expected)
    short = [one.embedding for one in sdk.embeddings.create(model=EMBEDDER, input=TEXTS, dimensions=64).data]
    agree(short, expected[:, :64] / np.linalg.norm(expected[:, :64], axis=1, keepdims=True))
    client = ollama.Client(server.url, headers=server.http.headers)
    agree(client.embed(f"{EMBEDDER}:latest", TEXTS).embeddings, expected)
    agree(client.embeddings(EMBEDDER, TEXTS[0]).embedding, server.client.embed(TEXTS[0]).embeddings[0].values)


def test_a_long_text_is_refused_by_its_name_or_cut_with_a_warning(server, sdk):
    with pytest.raises(openai.BadRequestError, match=r"input\[3\]") as caught:
        sdk.embeddings.create(model=EMBEDDER, input=[*TEXTS, LONG])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input[3]")
    assert server.http.post("/api/embed", json={"input": [*TEXTS, LONG]}).json()["vinotap"]["truncated"] == [3]
    with pytest.raises(ollama.ResponseError, match=r"input\[0\]"):
        ollama.Client(server.url, headers=server.http.headers).embed(EMBEDDER, LONG, truncate=False)
    body = {"query": "Why?", "documents": [*TEXTS, LONG]}
    assert server.http.post("/v2/rerank", json=body).json()["meta"]["warnings"][0].endswith("were cut: 3.")
    assert "documents[3]" in server.http.post("/v2/rerank", json=body | {"truncate": False}).json()["message"]


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_rank(server, kind):
    best, second = (
        kind(KEY, base_url=server.url).rerank(model=RERANKER, query="Where is Oslo?", documents=TEXTS, top_n=2).results
    )
    assert best.index == 1
    assert 1 > best.relevance_score > 0.5 > second.relevance_score > 0


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on translations
def test_openais_client_gets_a_transcript_in_each_format(sdk):
    # Lossless: after AAC, "Hello" and "below" are nearly tied, and the kernels' rounding decides.
    asked = {"model": SPEECH_MODEL, "file": ("note.m4a", sound_file(speak(), "m4a", codec="alac"))}
    verbose = sdk.audio.transcriptions.create(**asked, response_format="verbose_json")
    assert (words(verbose.text), verbose.language) == (words(SENTENCE), "english")
    assert 0 <= verbose.segments[0].start < verbose.segments[-1].end <= verbose.duration
    *deltas, done = sdk.audio.transcriptions.create(**asked, stream=True)
    assert "".join(one.delta for one in deltas) == done.text == verbose.text == verbose.text.strip()
    for form, opening in ("srt", "1\n00:00:0"), ("vtt", "WEBVTT\n\n00:00:0"):
        subtitles = sdk.audio.transcriptions.create(**asked, response_format=form)
        assert subtitles.startswith(opening)
        assert verbose.segments[-1].text.strip() in subtitles
    assert "anna" in words(sdk.audio.translations.create(**asked).text)
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.audio.transcriptions.create(model=SPEECH_MODEL, file=b"Not a recording.", stream=True)
    assert (caught.value.code, caught.value.param) == ("invalid_audio", "file")


def test_a_pdfs_chosen_page_is_read_through_each_chat_api(server, sdk):
    file = {"filename": "codes.pdf", "file_data": f"data:application/pdf;base64,{as_text(CODES)}", "pages": 2}
    messages = [user({"type": "file", "file": file}, CODE_QUESTION)]
    assert (
        "4817" in sdk.chat.completions.create(model=CHAT, messages=messages, max_tokens=40).choices[0].message.content
    )

    parts = [{"type": "input_file", **file}, {"type": "input_text", "text": CODE_QUESTION}]
    first = create(server.http, input=[{"role": "user", "content": parts}], max_output_tokens=40)
    assert "4817" in text_of(first)
    assert input_items(server.http, first)["data"][0]["content"][0]["file_data"] == file["file_data"]
    second = sdk.responses.create(model=CHAT, previous_response_id=first["id"], input="Again?", max_output_tokens=16)
    assert second.usage.input_tokens > first["usage"]["total_tokens"]

    def ask(data):
        document = {"type": "document", "source": {"type": "base64", "data": as_text(data)}, "pages": "2"}
        client = anthropic.Anthropic(base_url=server.url, api_key=KEY)
        return client.messages.create(
            model=CHAT, system="Be brief.", max_tokens=40, messages=[user(document, CODE_QUESTION)]
        )

    assert "4817" in ask(CODES).content[0].text
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]"):
        ask(CODES[:200])


def test_speech_in_a_chat_reaches_the_model_as_its_transcript(server, sdk):
    question, sound = (
        "What is my name?",
        {"type": "input_audio", "input_audio": {"data": as_text(spoken()), "format": "wav"}},
    )
    reply = sdk.chat.completions.create(model=CHAT, messages=[user(sound, question)], max_tokens=30)
    assert "Anna" in reply.choices[0].message.content
    parts = [sound, {"type": "input_text", "text": question}]
    response = sdk.responses.create(model=CHAT, input=[{"role": "user", "content": parts}], max_output_tokens=30)
    assert response.usage.input_tokens == reply.usage.prompt_tokens


def test_the_grpc_pages_example_runs(server, tmp_path):
    (tmp_path / "note.m4a").write_bytes(spoken(kind="m4a"))
    (tmp_path / "report.pdf").write_bytes(CODES)
    [example] = [one for one in (ROOT / "docs/grpc.md").read_text().split("```") if "client.embed(" in one]
    program = example.replace("python", "import vinotap", 1).replace(
        '"localhost:50051"', f"{server.target!r}, api_key={KEY!r}"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.startswith("128 1 0.9")
    assert "my name is Anna" in output


@every_task
def test_a_task_needs_a_key_and_a_model_that_has_it(server, task, model):
    route, request = work_for(task)
    assert server.http.post(route, **request, headers={"authorization": "Bearer wrong"}).status_code == 401
    call = {
        "embed": lambda client, **name: client.embed("a", **name),
        "rerank": lambda client, **name: client.rerank("a", ["b"], **name),
        "transcribe": lambda client, **name: list(client.transcribe(spoken(), **name)),
    }[task]
    assert error_of(call, server.stranger).reason == "INVALID_API_KEY"
    assert model in error_of(call, server.client, model=CHAT).message
    named = {"json": request["json"] | {"model": CHAT}} if "json" in request else request | {"data": {"model": CHAT}}
    for reply, able in [
        (server.http.post(route, **named), model),
        (server.http.post("/v1/chat/completions", json={"model": model, "messages": [user("Hi")]}), CHAT),
    ]:
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (400, "unsupported", "model")
        assert able in error["message"]


@every_task
def test_a_deadline_and_a_caller_that_leaves_stop_the_work_and_are_counted(server, task, model):
    def count(name):
        return server.metric(name, model=model)

    route, little = work_for(task)
    before = count("request_seconds_count")
    assert server.http.post(route, **little).status_code == 200
    assert (done := count("request_seconds_count")) == before + 1
    _, much = work_for(task, much=True)
    cancelled = count("cancellations_total")
    with posted(server.http, route, **much):
        wait_for(lambda: server.load().running)
    wait_for(lambda: count("cancellations_total") == cancelled + 1)
    server.wait_until_idle()
    assert server.http.post(route, **much, headers={"x-deadline-ms": "300"}).status_code == 504
    server.wait_until_idle()
    assert count("request_seconds_count") == done, "neither request was finished"
    assert server.http.post(route, **little).status_code == 200
    metrics = server.http.get("/metrics").text
    assert all(f'route="{route}",status="{status}"' in metrics for status in (200, 499, 504))


def test_no_process_that_serves_has_torch(server):
    for task in "embed", "rerank", "transcribe":
        route, request = work_for(task)
        assert server.http.post(route, **request).status_code == 200
    server.client.generate_unary([vinotap.user(vinotap.document(CODES))], max_tokens=1)
    mapped = {process.pid: [one.path for one in process.memory_maps()] for process in server.processes()}
    workers = [one.pid for one in server.client.hosted_models()]
    assert [any("libopenvino" in path for path in mapped[pid]) for pid in workers] == [True] * 4
    assert not [path for paths in mapped.values() for path in paths if "libtorch" in path]
