"""Tools and the choice among them, as the chat APIs of OpenAI and Ollama spell them."""

from typing import Any

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import ToolSpec

_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
    "any": pb.TOOL_MODE_REQUIRED,  # Mistral's word
}


class ToolFields(Body):
    tools: list[ToolSpec] = []
    tool_choice: Any = None

    def tool_fields(self) -> Json:
        """The `tools` and `tool_choice` of a GenerateRequest."""
        tools, choice = self.tools, self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            tools, choice = self._allowed(choice.get("allowed_tools") or choice)
        return {"tools": [tool.to_proto() for tool in tools], "tool_choice": _choice(choice)}

    def _allowed(self, allowance: Any) -> tuple[list[ToolSpec], Any]:
        """The model is shown only the allowed tools."""
        if not (isinstance(allowance, dict) and isinstance(allowance.get("tools"), list)):
            raise _refusal("of type allowed_tools needs a list of tools")
        names = set(map(_name, allowance["tools"]))
        if unknown := names - {tool.function.name for tool in self.tools}:
            raise _refusal(f"allows {min(unknown)[:128]!r}, which is not in tools")
        return [tool for tool in self.tools if tool.function.name in names], allowance.get("mode")


def _choice(choice: Any) -> pb.ToolChoice | None:
    if choice is None:
        return None
    if isinstance(choice, str) and choice in _MODES:
        return pb.ToolChoice(mode=_MODES[choice])
    return pb.ToolChoice(name=_name(choice))


def _name(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)} if name:
            return name
    raise _refusal(
        'must be "auto", "none" or "required", or name tools as {"type": "function", "function": {"name": ...}}'
    )


def _refusal(problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"tool_choice {problem}.", "tool_choice")
