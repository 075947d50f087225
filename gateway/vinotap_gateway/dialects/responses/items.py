"""The items of a request's input, and the messages that they become."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vinotap.fairness import checkpoint, paced
from vinotap.v1 import message_pb2 as pb
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.fields import Arguments
from vinotap_gateway.core.files import FileFields, InputAudio, detail_of

_ROLES = {"system": pb.ROLE_SYSTEM, "developer": pb.ROLE_SYSTEM, "user": pb.ROLE_USER, "assistant": pb.ROLE_ASSISTANT}
# Each type that is supported, and the fields that it needs.
_PARTS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), ("text",)),
    "refusal": ("refusal",),
    "input_image": ("image_url",),
    "input_file": (),
    "input_audio": ("input_audio",),
}
_ITEMS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
    "item_reference": ("id",),
}


def one_of(*kinds: str) -> AfterValidator:
    """Unlike a Literal, its error names the value, which is most often a feature that this server lacks."""

    def check(kind: str) -> str:
        if kind not in kinds:
            raise ValueError(f"{kind[:80]} is not supported by this server, which takes {', '.join(kinds)}")
        return kind

    return AfterValidator(check)


# A name is repeated for each function of its namespace, and each result of its call.
Name = Annotated[str, Field(max_length=1024)]


def tool_name(namespace: str, name: str) -> str:
    """The name that the model knows a function by."""
    return f"{namespace}.{name}" if namespace else name


def _require(body: Body, kind: str, fields: Sequence[str]) -> None:
    if missing := [name for name in fields if name not in body.model_fields_set]:
        raise ValueError(f"{kind} needs the field {missing[0]}")


class Part(FileFields):
    type: Annotated[str, one_of(*_PARTS)]
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    input_audio: InputAudio | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "input_file":
            self.require_one_source()
        elif self.file_id:
            raise ValueError("file_id is not supported by this server, which keeps no files. Send image_url")
        _require(self, self.type, _PARTS[self.type])
        return self

    @property
    def is_text(self) -> bool:
        return self.type not in ("input_image", "input_file", "input_audio")

    def add_to(self, message: pb.Message) -> None:
        """In place, since protobuf copies a message into its parent, and an image can be many megabytes."""
        checkpoint()
        if self.type == "input_image":
            image = message.content.add().image
            image.url, image.detail, image.pages = self.image_url, detail_of(self.detail), self.pages
        elif self.type == "input_file":
            self.add_document_to(message)
        elif self.type == "input_audio" and self.input_audio:
            self.input_audio.add_to(message)
        else:
            message.content.add(text=self.text or self.refusal)

    def to_json(self, text_type: str) -> Json:
        checkpoint()
        if self.type == "input_audio" and self.input_audio:
            return {"type": self.type, "input_audio": self.input_audio.model_dump()}
        if not self.is_text:
            fields = {"image_url"} if self.type == "input_image" else {"file_data", "file_url", "filename"}
            given = self.model_dump(include={*fields, "pages"}, exclude_defaults=True)
            return {"type": self.type, **given, "detail": self.detail}
        extras: Json = {"annotations": []} if text_type == "output_text" else {}
        return {"type": text_type, "text": self.text or self.refusal, **extras}


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


class Item(Body):
    type: Annotated[str, one_of(*_ITEMS)] = "message"
    id: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""
    call_id: str = ""
    name: Name = ""
    namespace: Name = ""
    arguments: Arguments = ""
    output: Parts = []
    prefix: bool = False  # Mistral's word for a message in progress

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.prefix:
            self.status = "in_progress"
        if self.model_fields_set == {"id"}:
            self.type = "item_reference"
        _require(self, self.type, _ITEMS[self.type])
        if self.type == "reasoning" and not all(part.is_text for part in self.content + self.summary):
            raise ValueError("reasoning holds only text")
        if self.encrypted_content and not self.content:
            hints.pass_over("encrypted_content")
        return self

    @property
    def is_begun(self) -> bool:
        """Whether it is the start of a reply, which the model or the next item goes on with."""
        return (self.type, self.role, self.status) == ("message", "assistant", "in_progress")

    @property
    def thought(self) -> str:
        return "\n\n".join(part.text for part in self.content or self.summary)

    def to_json(self) -> Json:
        """As it is stored and listed."""
        fields: Json
        match self.type:
            case "message":
                text_type = "output_text" if self.role == "assistant" else "input_text"
                fields = {"role": self.role, "content": [part.to_json(text_type) for part in self.content]}
            case "reasoning":
                fields = {"content": [part.to_json("reasoning_text") for part in self.content]}
                fields["summary"] = [part.to_json("summary_text") for part in self.summary]
            case "function_call":
                fields = {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}
                fields |= {"namespace": self.namespace} if self.namespace else {}
            case _:
                is_plain = [part.type for part in self.output] == ["text"]
                output = self.output[0].text if is_plain else [part.to_json("input_text") for part in self.output]
                fields = {"call_id": self.call_id, "output": output}
        return {"type": self.type, "id": self.id, "status": self.status, **fields}


def add_messages(request: GenerateRequest, items: Sequence[Item]) -> None:
    """A reply's thought, text and calls are items of their own here, and one message to a chat template."""
    called: dict[str, str] = {}
    # By their places, and joined at the end. Protobuf would keep every text on the way if they were appended.
    endings: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    thoughts: defaultdict[int, list[str]] = defaultdict(list)
    for before, item in paced(zip([None, *items], items, strict=False)):
        if before and _goes_on(before, item):
            place = len(request.messages) - 1, len(request.messages[-1].content) - 1
            endings[place] += (part.text or part.refusal for part in item.content)
        elif item.type == "reasoning":
            if thought := item.thought:
                _reply_for(item, request)
                thoughts[len(request.messages) - 1].append(thought)
        elif item.type == "function_call":
            called[item.call_id] = name = tool_name(item.namespace, item.name)
            _reply_for(item, request).tool_calls.add(id=item.call_id, name=name, arguments=item.arguments)
        elif item.type == "function_call_output":
            if item.call_id not in called:
                problem = (
                    f"No function_call before this function_call_output has the call_id {item.call_id[:80]!r}. "
                    "Send the call too, or the previous_response_id of the response that made it."
                )
                raise ApiError(400, "invalid_value", problem, "input")
            result = request.messages.add(role=pb.ROLE_TOOL, tool_call_id=item.call_id, name=called[item.call_id])
            for part in item.output:
                part.add_to(result)
        else:
            role = _ROLES[item.role]
            message = _reply_for(item, request) if role == pb.ROLE_ASSISTANT else request.messages.add(role=role)
            for part in item.content:
                part.add_to(message)
    for (index, number), texts in endings.items():
        request.messages[index].content[number].text += "".join(texts)
    for index, texts in thoughts.items():
        request.messages[index].reasoning = "\n\n".join(texts)


def _goes_on(before: Item, item: Item) -> bool:
    """Whether the item is the rest of a text that the one before it began."""
    is_text = all(part.is_text for part in before.content + item.content)
    return before.is_begun and bool(before.content) and is_text and (item.type, item.role) == ("message", "assistant")


def _reply_for(item: Item, request: GenerateRequest) -> pb.Message:
    """The assistant's message that the item belongs to. Nothing may come between calls and their results."""
    last = request.messages[-1] if request.messages else pb.Message()
    goes_on = last.role == pb.ROLE_ASSISTANT and (last.tool_calls or not last.content or item.type == "function_call")
    return last if goes_on else request.messages.add(role=pb.ROLE_ASSISTANT)
