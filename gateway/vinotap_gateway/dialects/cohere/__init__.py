"""Cohere's API for reranking, which Jina's follows."""

from vinotap_gateway.core.dialect import Dialect, authorization_header
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.dialects.cohere import routes


def _error_body(error: ApiError) -> Json:
    """Cohere's clients read `message`, and Jina's `detail`. `error` has the code and the field."""
    return {"message": str(error), "detail": str(error), **error.body()}


DIALECT = Dialect([routes.router], paths=("/v1/rerank", "/v2/"), error_body=_error_body, key_of=authorization_header)
