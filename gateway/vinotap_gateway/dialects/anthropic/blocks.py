"""The content blocks and tools that a request may hold. One of any other type is refused by its name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

import vinotap
from vinotap.v1.message_pb2 import Tool
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.files import Pages

_BY_TYPE = Field(discriminator="type")


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


OR_TEXT = BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]])


class TextBlock(Body):
    type: Literal["text"]
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        """The service recognises a file by its content, so `media_type` is not needed."""
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]
    pages: Pages = ""


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[list[Annotated[TextBlock | ImageBlock, _BY_TYPE]], OR_TEXT]


def _without_upload(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") == "file":
        raise ValueError('this server keeps no uploaded files. Send the file in a source of type "base64" or "url"')
    return source


class CitationsConfig(Body):
    enabled: bool = False


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[Base64Source | UrlSource | TextSource | ContentSource, _BY_TYPE, BeforeValidator(_without_upload)]
    title: str = ""
    context: str = ""
    citations: CitationsConfig = CitationsConfig()
    pages: Pages = ""

    @model_validator(mode="after")
    def _has_its_pages(self) -> Self:
        if self.pages and isinstance(self.source, TextSource | ContentSource):
            raise ValueError(f"a source of type {self.source.type} has no pages to choose from")
        return self


class SearchResultBlock(Body):
    type: Literal["search_result"]
    source: str
    title: str = ""
    content: Annotated[list[TextBlock], OR_TEXT]
    citations: CitationsConfig = CitationsConfig()


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Body):
    type: Literal["redacted_thinking"]


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}  # an object, or the text of a call that the client could not parse


class ToolReferenceBlock(Body):
    type: Literal["tool_reference"]
    tool_name: str


Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Content, _BY_TYPE]], OR_TEXT] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class CustomTool(Body):
    name: str
    description: str = ""
    input_schema: dict[str, Any] = {}
    input_examples: list[dict[str, Any]] = []
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_custom(cls, data: Any) -> Any:
        """Anthropic runs the other tools itself, or has trained its models on their schemas."""
        if isinstance(data, dict) and (kind := data.get("type")) not in (None, "custom"):
            raise ValueError(f"this server has no tool of type {kind}. It takes only tools with an input_schema")
        return data

    def to_proto(self) -> Tool:
        examples = (f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples)
        description = "\n".join(filter(None, (self.description, *examples)))
        return vinotap.tool(self.name, description, self.input_schema, self.strict)


class ToolByName(Body):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(Body):
    type: Literal["tool_definition"]
    definition: CustomTool


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolByDefinition, _BY_TYPE]


class EffortConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


Block = Content | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock
_OWNERS = {
    **dict.fromkeys(("thinking", "redacted_thinking", "tool_use"), "assistant"),
    **dict.fromkeys(("tool_addition", "tool_removal"), "system"),
    "tool_result": "user",
}


class MessageParam(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, _BY_TYPE]], OR_TEXT] = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("needs the field content")
        for block in self.content:
            if (owner := _OWNERS.get(block.type, self.role)) != self.role:
                raise ValueError(f"a block of type {block.type} belongs in a message of the role {owner}")
        return self
