"""A request for a ranking, and its gRPC form."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from vinotap.fairness import paced
from vinotap.v1.embedding_pb2 import RerankRequest
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body, pass_over_hints, refuse_unsupported
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import Cap

# Each is listed with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "max_chunks_per_doc": (1,),
    "relevant_spans": (),
    "return_embeddings": (False,),
    "truncate_prompt_tokens": (-1,),
}
_MOST_RANK_FIELDS = 64


def _as_document(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("must be a string, or an object with the field text")
    return {"text": value} if isinstance(value, str) else value


Document = Annotated[Json, BeforeValidator(_as_document, json_schema_input_type=str | Json)]


class RerankBody(Body):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"examples": [{"query": "Where is Oslo?", "documents": ["Rain.", "In Norway."]}]},
    )

    query: str
    documents: list[Document]
    model: str = ""
    top_n: Cap | None = None
    return_documents: bool | None = None
    rank_fields: list[str] = Field(default=[], max_length=_MOST_RANK_FIELDS)
    max_tokens_per_doc: Cap | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens_per_doc", "max_doc_length")
    )
    truncate: bool = Field(default=True, validation_alias=AliasChoices("truncate", "truncation"))

    def to_proto(self) -> RerankRequest:
        refuse_unsupported(self, _UNSUPPORTED)
        pass_over_hints(self, {"priority": (0,)})
        fields = list(dict.fromkeys(self.rank_fields)) or ["text"]
        for name in self.rank_fields:
            if self.documents and not any(name in document for document in self.documents):
                hints.warn(f"No document has the field {name} of rank_fields.")
        return RerankRequest(
            documents=(
                _text_of(document, fields, f"documents[{index}]")
                for index, document in enumerate(paced(self.documents))
            ),
            max_tokens_per_document=self.max_tokens_per_doc,
            **self.model_dump(include={"model", "query", "top_n", "truncate"}),
        )


def _text_of(document: Json, fields: list[str], place: str) -> str:
    present = [name for name in fields if document.get(name) is not None]
    if lacking := [name for name in present if not isinstance(document[name], str)] if present else fields:
        message = f"{place} needs text in the field {' or '.join(lacking)[:200]}. Only text can be ranked."
        raise ApiError(400, "invalid_value", message, place)
    if document.get("image") and "image" not in fields:
        hints.warn("The field image of a document was passed over. Only text can be ranked.")
    return "\n".join(document[name] for name in present)
