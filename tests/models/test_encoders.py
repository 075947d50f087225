"""Real embedding models and a real cross-encoder, against sentence-transformers in float32."""

from functools import cache

import numpy as np
import pytest

from tests.support.encoders import (
    E5,
    MINILM,
    MPNET,
    RERANKER,
    SENTENCES,
    TEXTS,
    cosines,
    logits_of,
    passages,
    reference,
    reference_logits,
    vectors_of,
)
from tests.support.in_process import LocalService

LEAST_COSINE = {"fp16": 0.999, "default": 0.995}
QUERIES = ["How many people live in Berlin?", "When is an object garbage-collected?", "how are exceptions handled"]
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "In 2014, the city state of Berlin had 37,368 live births.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "An exception is caught by a try statement, whose except clause says how to go on.",
    *SENTENCES[:12],
    *passages(2, 150),
    *passages(1, 700),
]


@pytest.fixture(scope="module", params=LEAST_COSINE)
def service(request):
    flags = [] if request.param == "default" else ["--weights", request.param]
    with LocalService(MINILM, MPNET, E5, RERANKER, "--preload", "false", *flags) as service:
        service.weights = request.param
        yield service


@cache
def expected(model):
    return reference(model).encode(TEXTS)


@pytest.mark.parametrize("model", [MINILM, MPNET, E5])
def test_vectors_are_those_of_sentence_transformers_alone_and_batched(service, model):
    def embed(texts):
        return vectors_of(service.client.embed(texts, model=model, truncate=True))

    wanted = expected(model)
    for way, found in {"alone": np.vstack([embed(one) for one in TEXTS]), "batched": embed(TEXTS)}.items():
        similar = cosines(found, wanted)
        print(f"{model} in {service.weights}, {way}: the least cosine is {similar.min():.6f}")
        assert similar.min() >= LEAST_COSINE[service.weights], f"{way}: {TEXTS[similar.argmin()][:60]!r}"
        np.testing.assert_allclose(np.linalg.norm(found, axis=1), np.linalg.norm(wanted, axis=1), rtol=1e-5)
    [card] = [one for one in service.client.models() if one.id == model]
    assert (card.context_length, card.dimensions) == (reference(model).max_seq_length, wanted.shape[1])


@pytest.mark.parametrize("query", QUERIES)
def test_the_cross_encoder_ranks_as_sentence_transformers_does(service, query):
    reply = service.client.rerank(query, DOCUMENTS, model=RERANKER, truncate=True)
    wanted, order = reference_logits(RERANKER, query, DOCUMENTS), [one.index for one in reply.results]
    print(service.weights, f"logits differ by up to {np.abs(logits_of(reply) - wanted).max():.3f}")
    assert order[:3] == np.argsort(-wanted)[:3].tolist()
    # Logits span about 20. Unrelated documents all get about -11, and such ties may fall either way.
    tie = {"fp16": 0.02, "default": 0.2}[service.weights]
    assert (wanted[order] - np.minimum.accumulate(wanted[order])).max() <= tie
    np.testing.assert_allclose(logits_of(reply), wanted, atol=2 * tie)
    assert [one.score for one in reply.results] == pytest.approx(1 / (1 + np.exp(-logits_of(reply)[order])))
    assert list(reply.truncated) == [len(DOCUMENTS) - 1]
