"""OpenAI's embeddings: the request, its gRPC form, and the reply."""

import base64
import struct
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict

from vinotap.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import Int32
from vinotap_gateway.core.replies import cut_inputs, task_measurements
from vinotap_gateway.dialects.openai.requests import Prompts, as_prompt

# Other servers' options, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "truncation_side": ("right",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "late_chunking": (False,),
    "normalized": (True,),
    **dict.fromkeys(("task", "instruction"), ("",)),
    **dict.fromkeys(("output_dtype", "embedding_type"), ("float",)),
}


class EmbeddingBody(Body):
    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"input": ["A text", "Another"]}]})

    input: Prompts
    model: str = ""
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool = True  # OpenAI's vectors have a length of 1
    prompt_name: str = ""
    input_type: str = ""  # another name for it
    truncate: bool = False
    truncate_prompt_tokens: int | None = None

    def to_proto(self) -> EmbedRequest:
        refuse_unsupported(self, _UNSUPPORTED)
        if self.truncate_prompt_tokens not in (None, -1):
            message = "truncate_prompt_tokens is supported only as -1, which cuts at the model's limit."
            raise ApiError(400, "unsupported", message, "truncate_prompt_tokens")
        return EmbedRequest(
            inputs=map(as_prompt, self.input),
            truncate=self.truncate or self.truncate_prompt_tokens == -1,
            prompt_name=self.prompt_name or self.input_type,
            **self.model_dump(include={"model", "dimensions", "normalize"}),
        )

    def reply(self, answer: EmbedResponse) -> Json:
        """For `whole`: its `data` is a generator."""
        encode = _as_base64 if self.encoding_format == "base64" else list
        return {
            "object": "list",
            "data": (
                {"object": "embedding", "index": index, "embedding": encode(one.values)}
                for index, one in enumerate(answer.embeddings)
            ),
            "model": answer.model,
            "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
            "vinotap": task_measurements(answer.timing, truncated=cut_inputs(answer)),
        }


def _as_base64(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
