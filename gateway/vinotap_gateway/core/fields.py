"""The parts of a request that several dialects share."""

import json
from itertools import chain
from typing import Annotated, Any, Literal

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.struct_pb2 import Struct
from pydantic import AfterValidator, BeforeValidator, Field

import vinotap
from vinotap import limits, messages
from vinotap.v1.generation_pb2 import GenerateRequest, GenerateUnaryRequest, ReasoningEffort
from vinotap.v1.message_pb2 import Tool
from vinotap_gateway.core import hints
from vinotap_gateway.core.accounts import ACCOUNT
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions

INT32_MAX = 2**31 - 1

Int32 = Annotated[int, Field(ge=-INT32_MAX, le=INT32_MAX)]
# An upper limit such as max_tokens. A value past 32 bits means "no limit", so it is clamped and not refused.
Cap = Annotated[int, Field(ge=-INT32_MAX), AfterValidator(lambda value: min(value, INT32_MAX))]
# Wrapped into 64 signed bits: some clients send unsigned seeds, and OpenAI's schema allows a little more than fits.
Seed = Annotated[int, Field(gt=-(2**64), lt=2**64), AfterValidator(lambda value: (value + 2**63) % 2**64 - 2**63)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SCALARS: dict[int, Any] = {
    **dict.fromkeys((FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FLOAT), float),
    FieldDescriptor.TYPE_INT32: Int32,
    FieldDescriptor.TYPE_INT64: Annotated[int, Field(ge=-(2**63), lt=2**63)],
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_STRING: str,
}
_STRUCT_WEIGHT = 20  # for --max-values: each value of a Struct is two protobuf fields or more


def _original_as_high(detail: Any) -> Any:
    if detail != "original":
        return detail
    hints.warn('detail "original" was served as "high", the most that this server has.')
    return "high"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _object_as_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


Detail = Annotated[
    messages.Detail, BeforeValidator(_original_as_high, json_schema_input_type=messages.Detail | Literal["original"])
]
Stop = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
# A call's arguments as text, which clients also send as an object.
Arguments = Annotated[str, BeforeValidator(_object_as_text, json_schema_input_type=str | dict[str, Any])]


def scalar_fields(message: Descriptor, but: set[str]) -> dict[str, Any]:
    """A protobuf message's numbers, booleans and strings, as field definitions for pydantic's `create_model`."""
    return {
        field.name: (kind | None, None) if field.has_presence else (kind, field.default_value)
        for field in message.fields
        if (kind := _SCALARS.get(field.type)) and not field.is_repeated and field.name not in but
    }


def as_template_kwargs(variables: dict[str, Any]) -> Struct:
    if account := ACCOUNT.get(None):
        _require_few(variables, account.options)
    struct = Struct()
    try:
        struct.update(variables)
        # Protobuf allows less nesting than JSON, and checks it only when it parses.
        GenerateUnaryRequest.FromString(
            GenerateUnaryRequest(request=GenerateRequest(chat_template_kwargs=struct)).SerializeToString()
        )
    except Exception:
        message = "chat_template_kwargs is nested too deeply, or holds a number that is too large."
        raise ApiError(400, "invalid_value", message, "chat_template_kwargs") from None
    return struct


def _require_few(variables: dict[str, Any], options: GatewayOptions) -> None:
    """Refuses before the slow conversion what `vinotap.limits` would refuse after it."""
    level, values = list(variables.values()), 0
    while level:
        if (values := values + _STRUCT_WEIGHT * len(level)) > options.max_values:
            raise limits.too_many_values(options)
        parents = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = list(chain.from_iterable(parents))


def effort_of(effort: Effort | None) -> ReasoningEffort.ValueType:
    name = "max" if effort == "xhigh" else effort or "unspecified"
    return ReasoningEffort.Value(f"REASONING_EFFORT_{name.upper()}")


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolSpec(Body):
    type: Literal["function"] = "function"
    function: Function

    def to_proto(self) -> Tool:
        return vinotap.tool(**dict(self.function))
