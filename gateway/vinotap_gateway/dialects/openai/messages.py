"""OpenAI's chat messages, and their gRPC form."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from vinotap.v1 import message_pb2 as pb
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.fields import Arguments, Detail
from vinotap_gateway.core.files import File, InputAudio, Pages, detail_of

_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
    "function": pb.ROLE_TOOL,
}


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"
    pages: Pages = ""


def _as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ContentPart(Body):
    type: Literal["text", "image_url", "file", "input_audio", "refusal"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_image_url)] = None
    file: File | None = None
    input_audio: InputAudio | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self

    def add_to(self, message: pb.Message) -> None:
        if self.type == "image_url" and self.image_url:
            image = message.content.add().image
            image.url = self.image_url.url
            image.detail, image.pages = detail_of(self.image_url.detail), self.image_url.pages
        elif self.type == "file" and self.file:
            self.file.add_document_to(message)
        elif self.type == "input_audio" and self.input_audio:
            self.input_audio.add_to(message)
        else:
            message.content.add(text=getattr(self, self.type))


class FunctionCall(Body):
    name: str
    arguments: Arguments = ""

    def to_proto(self, call_id: str = "") -> pb.ToolCall:
        return pb.ToolCall(id=call_id, name=self.name, arguments=self.arguments)


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


def _as_parts(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    return (
        [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts] if isinstance(parts, list) else parts
    )


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[ContentPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart])
    ] = []
    refusal: str = ""
    name: str = ""
    tool_calls: list[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: Any = None  # the same as text, at vLLM and OpenRouter. Other clients keep objects of their own here.
    prefix: bool = Field(default=False, validation_alias=AliasChoices("prefix", "partial"))  # Mistral's, Moonshot's

    def add_to(self, request: GenerateRequest) -> None:
        """In place, since protobuf copies a message into its parent, and an image can be many megabytes."""
        calls = [call.function.to_proto(call.id) for call in self.tool_calls]
        calls += [self.function_call.to_proto()] if self.function_call else []
        message = request.messages.add(
            role=_ROLES[self.role],
            name=self.name,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else ""),
        )
        for part in self.content:
            part.add_to(message)
        if self.refusal:
            message.content.add(text=self.refusal)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]

    def text(self) -> str:
        return "".join(part.text for part in self.content)
