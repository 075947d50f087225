"""A request's tools, and its choice among them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

import vinotap
from vinotap.fairness import paced
from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.dialects.responses.items import Name, one_of, tool_name

Mode = Literal["auto", "none", "required"]


class FunctionTool(Body):
    type: Annotated[str, one_of("function")] = "function"
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    # Left unset, OpenAI makes a schema strict where it can and never refuses one. Our strict would refuse.
    strict: bool = False
    defer_loading: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, data: Any) -> Any:
        """Chat completions nest these fields, and so does the SDK's `pydantic_function_tool`."""
        return data | data["function"] if isinstance(data, dict) and isinstance(data.get("function"), dict) else data


class ResponseTool(FunctionTool):
    """A function, or a namespace of them."""

    type: Annotated[str, one_of("function", "namespace")] = "function"
    tools: list[FunctionTool] = []

    def to_json(self) -> Json:
        unused = {"tools"} if self.type == "function" else {"parameters", "strict"}
        return self.model_dump(exclude=unused, exclude_none=True)


class AllowedTool(Body):
    type: Annotated[str, one_of("function", "namespace")] = "function"
    name: str
    namespace: str = ""


class Choice(Body):
    type: Annotated[str, one_of("function", "allowed_tools")] | None = None  # None for a bare mode
    mode: Mode = "auto"
    name: str = ""
    namespace: str = ""
    tools: list[AllowedTool] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (
            needed := {"function": "name", "allowed_tools": "tools", None: "mode"}[self.type]
        ) not in self.model_fields_set:
            raise ValueError(f"needs the field {needed if self.type else 'type'}")
        return self

    def to_json(self) -> Json | str:
        if self.type is None or self.mode == "none":
            return self.mode
        return self.model_dump(exclude_unset=True) | ({"mode": self.mode} if self.type == "allowed_tools" else {})


def _as_choice(value: Any) -> Any:
    return {"mode": value} if isinstance(value, str) else value


ToolChoice = Annotated[Choice, BeforeValidator(_as_choice, json_schema_input_type=Mode | Choice)]


def functions_of(tools: Sequence[ResponseTool]) -> Iterator[tuple[ResponseTool | None, FunctionTool]]:
    """Each function, after its namespace if it has one."""
    for tool in tools:
        yield from ((tool, one) for one in tool.tools) if tool.type == "namespace" else [(None, tool)]


def add_tools(request: pb.GenerateRequest, tools: Sequence[ResponseTool], choice: Choice) -> None:
    """With `allowed_tools`, the model is shown only those. A namespace's description goes with its first function."""
    allowed, known = {tool_name(one.namespace, one.name) for one in choice.tools}, set()
    intros = {tool.name: tool.description for tool in tools if tool.type == "namespace"}
    for group, function in paced(functions_of(tools)):
        name = tool_name(group.name if group else "", function.name)
        known |= (names := {name, group.name if group else name})
        if function.defer_loading:
            hints.pass_over("defer_loading")
        if choice.type != "allowed_tools" or names & allowed:
            description = "\n".join(filter(None, (intros.pop(group.name, "") if group else "", function.description)))
            request.tools.append(vinotap.tool(name, description, function.parameters, function.strict))
    if unknown := allowed - known:
        message = f"tool_choice allows {min(unknown)[:128]!r}, which is not in tools."
        raise ApiError(400, "invalid_value", message, "tool_choice")
    if choice.type == "function":
        request.tool_choice.name = tool_name(choice.namespace, choice.name)
    else:
        request.tool_choice.mode = pb.ToolMode.Value(f"TOOL_MODE_{choice.mode.upper()}")
