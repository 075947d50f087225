"""Embed and Rerank on real weights: their options, their limits, and finding a model by its task."""

import grpc
import numpy as np
import pytest

from tests.support.api import error_of
from tests.support.encoders import E5, MINILM, RERANKER, SENTENCES, logits_of, passages, reference, vectors_of
from tests.support.in_process import LocalService
from tests.support.models import TEXT_MODEL

[LONG] = passages(1, 700)


@pytest.fixture(scope="module")
def service():
    with LocalService(MINILM, RERANKER, TEXT_MODEL, E5, "--preload", "false", "--max-inputs", "40") as service:
        yield service


@pytest.fixture
def client(service):
    yield service.client
    assert len(service.client.embed("The next request works.").embeddings) == 1


def refusal(call, *arguments, **options):
    error = error_of(call, *arguments, **options)
    assert error.code is grpc.StatusCode.INVALID_ARGUMENT
    return str(error)


def test_token_ids_give_the_texts_vector_with_their_control_tokens_or_without(client):
    ids = reference(MINILM).tokenizer(SENTENCES[0]).input_ids
    reply = client.embed([SENTENCES[0], ids, ids[1:-1]])
    assert (len({tuple(one.values) for one in reply.embeddings}), reply.prompt_tokens) == (1, 3 * len(ids))


def test_a_vector_does_not_depend_on_the_rest_of_its_batch(client):
    alone = np.vstack([vectors_of(client.embed(text)) for text in SENTENCES[:8]])
    np.testing.assert_allclose(vectors_of(client.embed(SENTENCES[:8])), alone, atol=1e-6)


def test_fewer_dimensions_are_normalized_again(client):
    [whole], [part] = (vectors_of(client.embed("Hello", dimensions=size)) for size in (None, 64))
    np.testing.assert_allclose(part, whole[:64] / np.linalg.norm(whole[:64]), atol=1e-6)
    assert np.linalg.norm(vectors_of(client.embed("Hello", normalize=False))) > 2


def test_a_control_token_in_a_text_stays_text(client):
    assert client.embed("a [SEP] b").embeddings == client.embed("a [ sep ] b").embeddings
    np.testing.assert_array_equal(*(logits_of(client.rerank(f"a {one}", [one])) for one in ("[SEP]", "[ sep ]")))


def test_the_limit_is_exact_and_truncation_is_reported(client):
    fitting = "word " * 254
    assert client.embed(fitting).prompt_tokens == 256
    assert "256 tokens, and inputs[1] has more" in refusal(client.embed, [fitting, fitting + "more"])
    reply = client.embed([fitting, fitting + "more" + " words" * 500_000], truncate=True)
    assert [one.truncated for one in reply.embeddings] == [False, True]
    assert reply.embeddings[0].values == reply.embeddings[1].values


def test_words_after_a_long_run_of_spaces_are_not_lost(client):
    assert client.embed("one" + " " * 50_000 + "two").embeddings == client.embed("one two").embeddings


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([], {}, "inputs is empty"),
        (["a", []], {}, "inputs[1] is an empty list"),
        (["a", [30522]], {}, "inputs[1]"),
        ([[5] * 255], {}, "inputs[0] has more"),
        (["a"] * 41, {}, "--max-inputs"),
        ("a", {"dimensions": 385}, "dimensions"),
        ("a", {"dimensions": 0}, "dimensions"),
        ("a", {"prompt_name": "other"}, "prompt_name must be one of query, document"),
        ("a", {"model": f"{MINILM}:entropy"}, "only for models that generate"),
    ],
)
def test_a_bad_embedding_request(client, inputs, options, words):
    assert words in refusal(client.embed, inputs, **options)


@pytest.mark.parametrize(
    ("query", "documents", "options", "words"),
    [
        (" ", ["a"], {}, "query is empty"),
        ("q", [], {}, "documents is empty"),
        ("q", ["a"] * 41, {}, "--max-inputs"),
        ("q", ["a", LONG], {}, "documents[1] with the query has more"),
        (LONG, ["a"], {}, "and query has more"),
        ("q", ["a"], {"top_n": 0}, "top_n"),
    ],
    ids=range(6),
)
def test_a_bad_ranking_request(client, query, documents, options, words):
    assert words in refusal(client.rerank, query, documents, **options)


def test_top_n_and_a_limit_for_each_document(client):
    documents = ["Cheese is made from milk.", "Nothing here yet. Oslo is the capital of Norway.", "Oslo"]
    reply = client.rerank("What is the capital of Norway?", documents, top_n=2)
    assert ([one.index for one in reply.results], reply.model) == ([1, 2], RERANKER)
    reply = client.rerank("What is the capital of Norway?", documents, max_tokens_per_document=4)
    assert (reply.results[0].index, list(reply.truncated)) == (2, [0, 1])


def test_a_model_that_lacks_the_task_names_those_that_have_it(client):
    for model in RERANKER, TEXT_MODEL:
        assert f"cannot embed text. These can: {MINILM}, {E5}." in refusal(client.embed, "a", model=model)
    assert f"These can: {RERANKER}." in refusal(client.rerank, "q", ["a"], model=E5)
    assert f"These can: {TEXT_MODEL}." in refusal(client.generate_unary, "Hello", model=MINILM)
    assert "No model that is served here can" in refusal(lambda: next(client.transcribe(b"RIFF")))


def test_without_a_name_each_task_finds_its_model(client):
    assert client.generate_unary("Hello", max_tokens=1).model == TEXT_MODEL
    assert (client.embed("a").model, client.rerank("q", ["a"]).model) == (MINILM, RERANKER)
