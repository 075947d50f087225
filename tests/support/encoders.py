"""The embedding models and the cross-encoder that tests use, texts for them, and their references."""

from functools import cache

import numpy as np

from tests.support.models import PROSE

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
E5, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

SENTENCES = [f"{one}." for one in PROSE.split(". ")] * 2


def passages(count, words):
    every = PROSE.split()
    starts = np.random.default_rng(0).integers(len(every) - words, size=count)
    return [" ".join(every[start : start + words]) for start in starts]


# The last one is past every model's limit.
TEXTS = ["", "a", "How do I reset my password?", "Größe, naïve café, 東京 🙂\tand\n42%", *SENTENCES[:20]]
TEXTS += [*passages(2, 120), *passages(2, 190), *passages(1, 280), *passages(1, 700)]


def vectors_of(reply):
    return np.array([one.values for one in reply.embeddings], np.float32)


def cosines(vectors, others):
    return (vectors * others).sum(axis=1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(others, axis=1)


def logits_of(reply):
    """In the order of the documents."""
    return np.array([one.logit for one in sorted(reply.results, key=lambda one: one.index)])


@cache
def reference(model):
    """A model as sentence-transformers runs it, in float32."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": "float32"})


def reference_logits(model, query, documents):
    return _cross_encoder(model).predict([(query, one) for one in documents], activation_fn=lambda logits: logits)


@cache
def _cross_encoder(model):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model), device="cpu", model_kwargs={"dtype": "float32"})
