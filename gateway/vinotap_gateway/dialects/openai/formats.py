"""The fields that ask for structured output: OpenAI's, and vLLM's for regular expressions and choices."""

import json
from typing import Any, Literal

from pydantic import Field

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.errors import ApiError


class JsonSchema(Body):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "regex", "choice"] = "text"
    json_schema: JsonSchema | None = None
    regex: str | None = None
    choice: list[str] | None = None

    def as_outputs(self) -> dict[str, Any]:
        if self.type in ("text", "json_object"):
            return {"json_object": self.type == "json_object" or None}
        if (value := getattr(self, self.type)) is None:
            message = f"response_format of type {self.type} needs the field {self.type}."
            raise ApiError(400, "invalid_value", message, "response_format")
        return {"json": value.definition} if isinstance(value, JsonSchema) else {self.type: value}


class StructuredOutputs(Body):
    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: None = None  # known, and not supported


class FormatFields(Body):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def output_format(self) -> pb.OutputFormat | None:
        guided = {"json": self.guided_json, "regex": self.guided_regex, "choice": self.guided_choice}
        sources = self.response_format.as_outputs(), self.structured_outputs.model_dump(by_alias=True), guided
        given: list[tuple[str, Any]] = [item for source in sources for item in source.items() if item[1] is not None]
        match given:
            case []:
                return None
            case [("json", schema)]:
                return pb.OutputFormat(json_schema=schema if isinstance(schema, str) else json.dumps(schema))
            case [("choice", values)]:
                return pb.OutputFormat(choice=pb.Alternatives(values=values))
            case [(kind, value)]:
                return pb.OutputFormat(**{kind: value})
        raise ApiError(400, "invalid_value", "The request asks for more than one output format.", "response_format")
