"""Documents and recordings in a chat, as OpenAI's two APIs spell them."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from vinotap.v1 import message_pb2 as pb
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.fields import Detail

_URL = re.compile("data:|https?://", re.IGNORECASE)


def _as_ranges(pages: Any) -> Any:
    numbers = pages if isinstance(pages, list) else [pages]
    return ",".join(map(str, numbers)) if numbers and all(type(one) is int for one in numbers) else pages


# The pages of a PDF or a TIFF to read: text such as "1-3,7", a number, or a list of numbers.
Pages = Annotated[str, BeforeValidator(_as_ranges, json_schema_input_type=str | int | list[int])]


def as_url(content: str) -> str:
    """A URL or a data URI as it is, and bare base64 as a data URI. The service knows a file by its content."""
    return content if _URL.match(content) else f"data:;base64,{content}"


def detail_of(detail: Detail) -> pb.ImageDetail.ValueType:
    return pb.ImageDetail.Value(f"IMAGE_DETAIL_{detail.upper()}")


class FileFields(Body):
    file_data: str = ""
    file_url: str = ""
    file_id: str = ""
    filename: str = ""
    pages: Pages = ""
    detail: Detail = "auto"

    def require_one_source(self) -> None:
        if self.file_id:
            raise ValueError("file_id is not supported by this server, which keeps no files. Send file_data")
        if bool(self.file_data) == bool(self.file_url):
            raise ValueError("needs either file_data or file_url, and not an empty one")

    def add_document_to(self, message: pb.Message) -> None:
        """In place, since protobuf copies a message into its parent, and a file can be many megabytes."""
        document = message.content.add().document
        document.url = self.file_url or as_url(self.file_data)
        document.name, document.pages, document.detail = self.filename, self.pages, detail_of(self.detail)


class File(FileFields):
    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.require_one_source()
        return self


class InputAudio(Body):
    data: str
    format: str = "wav"  # only kept for a stored response: the service knows the format by the content
    language: str = ""

    def add_to(self, message: pb.Message) -> None:
        audio = message.content.add().audio
        audio.url, audio.language = as_url(self.data), self.language
