"""OpenAI's tools, which Ollama's API shares."""

from typing import Any, Literal

import vinotap
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import Tool
from vinotap_gateway.bodies import Body

_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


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


def read_tool_choice(choice: Any) -> pb.ToolChoice:
    match choice:
        case str() if choice in _MODES:
            return pb.ToolChoice(mode=_MODES[choice])
        case {"type": "function", "function": {"name": str(name)}} if name:
            return pb.ToolChoice(name=name)
    raise ValueError('must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')
