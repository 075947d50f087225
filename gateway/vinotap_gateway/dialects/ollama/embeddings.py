"""Ollama's two requests for vectors, their gRPC form, and their replies."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict

from vinotap.fairness import paced
from vinotap.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from vinotap.v1.generation_pb2 import Prompt
from vinotap_gateway.core.bodies import Body, pass_over_hints
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.fields import Int32
from vinotap_gateway.core.replies import cut_inputs, task_measurements
from vinotap_gateway.dialects.ollama.requests import RUNTIME_OPTIONS, Options, seconds_of


def _as_texts(value: Any) -> Any:
    return [] if value == "" else [value] if isinstance(value, str) else value


class VectorBody(Body):
    """Its gRPC request has no inputs if the caller only wants the model loaded or unloaded."""

    model_config = ConfigDict(extra="allow")

    OUR_NAMES: ClassVar[dict[str, str]]  # for the gRPC request's fields

    model: str = ""
    truncate: bool = True
    dimensions: Int32 = 0
    prompt_name: str = ""
    options: Options = Options()
    keep_alive: Any = None

    def to_proto(self) -> EmbedRequest:
        pass_over_hints(self.options, RUNTIME_OPTIONS)
        pass_over_hints(self, {"input": (), "prompt": ()})  # the other route's
        return EmbedRequest(
            dimensions=self.dimensions or None,
            keep_alive_seconds=seconds_of(self.keep_alive),
            **self.model_dump(include={"model", "truncate", "prompt_name"}),
        )

    def reply(self, answer: EmbedResponse, seconds: float) -> Json:
        """For `whole`. `seconds` have passed since the request arrived."""
        return {"vinotap": task_measurements(answer.timing, truncated=cut_inputs(answer))}


class EmbedBody(VectorBody):
    OUR_NAMES = {"inputs": "input"}

    input: Annotated[list[str], BeforeValidator(_as_texts, json_schema_input_type=str | list[str])] = []

    def to_proto(self) -> EmbedRequest:
        request = super().to_proto()
        request.inputs.extend(Prompt(text=text) for text in paced(self.input))
        request.normalize = True
        return request

    def reply(self, answer: EmbedResponse, seconds: float) -> Json:
        return {
            "model": answer.model,
            "embeddings": (list(one.values) for one in answer.embeddings),
            "total_duration": round(1e9 * seconds),
            "load_duration": round(1e6 * answer.timing.load_ms),
            "prompt_eval_count": answer.prompt_tokens,
            **super().reply(answer, seconds),
        }


class EmbeddingsBody(VectorBody):
    """The older route, for one text."""

    OUR_NAMES = {"inputs[0]": "prompt"}

    prompt: str = ""

    def to_proto(self) -> EmbedRequest:
        request = super().to_proto()
        request.inputs.extend([Prompt(text=self.prompt)] if self.prompt else [])
        return request

    def reply(self, answer: EmbedResponse, seconds: float) -> Json:
        values = list(answer.embeddings[0].values) if answer.embeddings else []
        return {"embedding": values, **super().reply(answer, seconds)}
