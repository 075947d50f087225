"""The two routes for reranking."""

from fastapi import APIRouter, Request, Response

from vinotap.metadata import REQUEST_ID
from vinotap_gateway.core.bodies import documented, read_task
from vinotap_gateway.core.context import client_of, timeout_of
from vinotap_gateway.core.errors import in_terms_of
from vinotap_gateway.core.replies import task_measurements
from vinotap_gateway.core.whole import whole
from vinotap_gateway.dialects.cohere.requests import RerankBody

router = APIRouter(tags=["Cohere and Jina"])


@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
async def rerank(request: Request) -> Response:
    """Orders documents by how well they answer a query. As at Jina, the results hold their documents by default."""
    return await _rerank(request, version=1)


@router.post("/v2/rerank", openapi_extra=documented(RerankBody))
async def rerank_v2(request: Request) -> Response:
    """The same, but by default without the documents."""
    return await _rerank(request, version=2)


async def _rerank(request: Request, version: int) -> Response:
    body, message = await read_task(request, RerankBody, RerankBody.to_proto)
    with in_terms_of({"max_tokens_per_document": "max_tokens_per_doc"}):
        answer = await client_of(request).rerank(message, timeout=timeout_of(request))
    with_documents = version == 1 if body.return_documents is None else body.return_documents
    facts = task_measurements(answer.timing, truncated=answer.truncated, inputs="documents")
    reply = {
        "id": request.state.metadata[REQUEST_ID],
        "model": answer.model,
        "results": (
            {"index": one.index, "relevance_score": one.score}
            | ({"document": body.documents[one.index]} if with_documents else {})
            for one in answer.results
        ),
        "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
        "meta": {
            "api_version": {"version": str(version)},
            "tokens": {"input_tokens": answer.prompt_tokens},
            "warnings": facts.get("warnings", []),
        },
        "vinotap": facts,
    }
    return await whole(lambda: reply, answer.ByteSize())
