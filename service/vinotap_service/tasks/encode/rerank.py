"""Ranks documents for a query, with a cross-encoder."""

import math
from dataclasses import dataclass

import numpy as np

from vinotap_service.engine.encoding import Text
from vinotap_service.errors import invalid, require_range
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.meter import Meter


@dataclass(frozen=True, slots=True)
class RerankRequest:
    query: str
    documents: list[str]
    top_n: int | None = None
    truncate: bool = False
    max_tokens_per_document: int | None = None

    def check(self) -> None:
        if not self.query.strip():
            raise invalid("query", "is empty")
        if not self.documents:
            raise invalid("documents", "is empty")
        for name in ("top_n", "max_tokens_per_document"):
            if (value := getattr(self, name)) is not None:
                require_range(name, value, 1, math.inf)


@dataclass(frozen=True, slots=True)
class Ranked:
    index: int
    score: float
    logit: float


@dataclass(frozen=True, slots=True)
class Ranking:
    results: list[Ranked]  # the best first
    truncated: list[int]
    prompt_tokens: int


async def rerank(request: RerankRequest, model: EncoderModel, meter: Meter) -> Ranking:
    prompt = model.tokenizer.prompts[model.modules.default_prompt]
    query, *documents = await model.tokenize(
        [prompt.text + request.query, *request.documents], model.card.context_length
    )
    pairs, truncated = await on_thread(_pairs, request, prompt.tokens + query, documents, model)
    logits = (await model.encode(pairs, meter))[:, 0].astype(float)
    scores, order = np.exp(-np.logaddexp(0, -logits)), np.argsort(-logits, kind="stable")[: request.top_n].tolist()
    return Ranking([Ranked(one, scores[one], logits[one]) for one in order], truncated, sum(map(len, pairs)))


def _pairs(
    request: RerankRequest, query: list[int], documents: list[list[int]], model: EncoderModel
) -> tuple[list[Text], list[int]]:
    template, pairs, truncated = model.tokenizer.pair, [], []
    room = model.card.context_length - len(template)
    for index, whole in enumerate(documents):
        document = whole[: request.max_tokens_per_document]
        if len(query) + len(document) > room and not (request.truncate and room > 1):
            raise (
                model.too_long("query")
                if len(query) > room
                else model.too_long(f"documents[{index}]", " with the query")
            )
        # As in transformers, the shorter text keeps up to half of the room, and the longer one gets the rest.
        share = max(room // 2 + room % 2 * (len(query) > len(document)), room - len(document))
        first = [*template.before, *query[:share], *template.between]
        kept = document[: room - len(query[:share])]
        pairs.append(Text(np.array([*first, *kept, *template.after], np.int32), len(first) * template.has_types))
        if len(query) > share or len(kept) < len(whole):
            truncated.append(index)
    return pairs, truncated
