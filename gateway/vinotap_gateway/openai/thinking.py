"""The fields that steer the chat template."""

from typing import Any, Literal

from google.protobuf.struct_pb2 import Struct

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.errors import ApiError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def effort_of(effort: Effort | None) -> pb.ReasoningEffort.ValueType:
    name = "max" if effort == "xhigh" else effort or "unspecified"
    return pb.ReasoningEffort.Value(f"REASONING_EFFORT_{name.upper()}")


def as_struct(variables: dict[str, Any]) -> Struct:
    struct = Struct()
    try:
        struct.update(variables)
        # Protobuf nests less deeply than JSON, and only a parser notices.
        pb.GenerateUnaryRequest.FromString(
            pb.GenerateUnaryRequest(request=pb.GenerateRequest(chat_template_kwargs=struct)).SerializeToString()
        )
    except Exception:
        message = "chat_template_kwargs is nested too deeply, or holds a number that is too large."
        raise ApiError(400, "invalid_value", message, "chat_template_kwargs") from None
    return struct
