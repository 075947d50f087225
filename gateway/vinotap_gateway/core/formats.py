"""The fields that constrain an answer, as each server's clients spell them. Each is enforced or refused."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from vinotap.v1 import generation_pb2 as pb
from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body, refuse_unsupported
from vinotap_gateway.core.errors import ApiError, Json

Schema = dict[str, Any] | str
Constraint = tuple[str, Any]  # a field of OutputFormat, and its value

# Constraints that cannot be enforced. An empty one asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = dict.fromkeys(
    (
        *("grammar", "guided_grammar", "grammar_string", "ebnf", "structural_tag", "guided_decoding"),
        *("guided_whitespace_pattern", "allowed_token_ids", "bad_words", "banned_strings", "banned_tokens"),
        *("banned_regex", "banned_regex_case_insensitive", "logits_processors", "custom_logit_processor"),
    ),
    ("", [], {}),
)
_ANY_OBJECT = ("json_object", True)
_CONTAINERS = ("options", "extra_body", "nvext")  # where clients put a field that belongs at the top
_FORMAT_TYPES = (None, "text", "json", "json_object", "json_schema")
_WRAPPERS = ("json_schema", "schema", "schema_", "parameters", "input_schema", "value")  # keys that hold a schema
_KEYWORDS = {
    *("properties", "required", "additionalProperties", "patternProperties", "items", "prefixItems", "pattern"),
    *("enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "$ref", "$defs", "definitions", "$schema"),
}


def _is_schema(value: Json) -> bool:
    return bool(_KEYWORDS & value.keys()) or value.get("type") not in _FORMAT_TYPES


def _schema(value: Any, param: str) -> Any:
    """`value` stands where a schema should. If it is a wrapper instead, it would allow any answer."""
    if isinstance(value, dict) and not _is_schema(value) and any(isinstance(value.get(k), dict) for k in _WRAPPERS):
        return _unwrap(value, param)
    return value


def _unwrap(wrapper: Any, param: str) -> Any:
    """`wrapper` should hold a schema, but may be one. None if it has only labels such as `name`."""
    if not isinstance(wrapper, dict):
        return wrapper
    held = {key: wrapper[key] for key in _WRAPPERS if wrapper.get(key) is not None}
    found = [_unwrap(value, param) if key == "json_schema" else _schema(value, param) for key, value in held.items()]
    if stray := sorted(_KEYWORDS & wrapper.keys()) if held else ():
        raise ApiError(400, "invalid_value", f'{param} has "{stray[0]}" beside its schema. Move it inside.', param)
    if held:
        first, *others = [one for one in found if one is not None] or [None]
        if any(other != first for other in others):
            raise ApiError(400, "invalid_value", f"{param} holds more than one schema.", param)
        return first
    if _is_schema(wrapper):
        schema = {key: value for key, value in wrapper.items() if key not in ("name", "strict")}
        if schema.get("type") in _FORMAT_TYPES:
            schema.pop("type", None)
        return {"type": "object", **schema} if "properties" in schema else schema
    if odd := [key for key, value in wrapper.items() if isinstance(value, dict | list)]:
        raise ApiError(400, "invalid_value", f'{param} has "{odd[0][:50]}", but a schema belongs in "schema".', param)
    return None


class ResponseFormat(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json", "json_object", "json_schema", "regex", "choice"] = "text"
    json_schema: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None

    def constraints(self, param: str) -> Iterator[Constraint]:
        refuse_unsupported(self, _UNSUPPORTED)
        schema = _unwrap(self.model_dump(include={"json_schema"}, exclude_none=True) | (self.model_extra or {}), param)
        if schema is None and self.type == "json_schema" and self.json_schema is not None:
            schema = {"type": "object"}
        given = {"json_schema": schema, "regex": self.regex, "choice": self.choice}
        if given.get(self.type, True) is None:
            raise ApiError(400, "invalid_value", f"{param} of type {self.type} needs the field {self.type}.", param)
        yield from given.items()
        yield "json_object", self.type in ("json", "json_object") or None


class StructuredOutputs(Body):
    """vLLM's."""

    model_config = ConfigDict(extra="allow")

    definition: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    disable_fallback: bool = False  # there is only one grammar engine

    def constraints(self, param: str) -> Iterator[Constraint]:
        for name in (f"{param}.{name[:50]}" for name, value in (self.model_extra or {}).items() if value):
            raise ApiError(400, "unsupported", f"{name} is not supported by this server.", name)
        yield from (("json_schema", _schema(self.definition, param)), ("regex", self.regex), ("choice", self.choice))
        yield "json_object", self.json_object or None


class TextOptions(Body):
    """`text` of the Responses API, and `output_config` of the Messages API."""

    format: ResponseFormat = ResponseFormat()
    verbosity: Any = "medium"
    effort: Any = None

    @model_validator(mode="before")
    @classmethod
    def _with_its_wrapper(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {}
        is_bare = not data.get("format") and data.keys() & {"type", "schema", "json_schema"}
        return data | {"format": {key: data[key] for key in data if key not in cls.model_fields}} if is_bare else data

    def constraints(self, param: str) -> Iterator[Constraint]:
        for name in ("verbosity", "effort"):
            if getattr(self, name) != TextOptions.model_fields[name].default:
                hints.pass_over(f"{param}.{name}")
        return self.format.constraints(f"{param}.format")


class FormatFields(Body):
    model_config = ConfigDict(extra="allow")

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    text: TextOptions | None = None
    output_config: TextOptions | None = None
    output_format: ResponseFormat | None = None
    format: Any = ""
    response_schema: Any = Field(default=None, validation_alias=AliasChoices("response_schema", "schema"))
    guided_json_object: bool = False
    json_schema: Schema | None = None
    guided_json: Schema | None = None
    regex: str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _none_is_misplaced(cls, data: Any) -> Any:
        for container in _CONTAINERS if isinstance(data, dict) else ():
            for name in (*FormatFields.model_fields, *_UNSUPPORTED):
                if isinstance(inner := data.get(container), dict) and (inner.get(name) or None) not in (
                    None,
                    data.get(name),
                ):
                    message = f"{container}.{name} would have no effect. Send {name} at the top of the body."
                    raise ApiError(400, "invalid_value", message, f"{container}.{name}")
        return data

    def format_asked(self) -> pb.OutputFormat | None:
        refuse_unsupported(self, _UNSUPPORTED)
        given = [one for one in self._constraints() if one[1] is not None]
        if _ANY_OBJECT in given:  # clients ask for JSON, and add its schema in another field
            given = [one for one in given if one != ("json_schema", {})]
            if any(kind == "json_schema" for kind, _ in given):
                given = [one for one in given if one != _ANY_OBJECT]
        if any(other != given[0] for other in given[1:]):
            raise ApiError(400, "invalid_value", "The request asks for more than one output format.", "response_format")
        match given[:1]:
            case [("json_schema", schema)]:
                return pb.OutputFormat(json_schema=schema if isinstance(schema, str) else json.dumps(schema))
            case [("choice", values)]:
                return pb.OutputFormat(choice=pb.Alternatives(values=values))
            case [(kind, value)]:
                return pb.OutputFormat(**{kind: value})
        return None

    def _constraints(self) -> Iterator[Constraint]:
        for name in ("response_format", "structured_outputs", "text", "output_config", "output_format"):
            if holder := getattr(self, name):
                yield from holder.constraints(name)
        for name in ("json_schema", "guided_json"):
            yield "json_schema", _schema(getattr(self, name), name)
        if isinstance(self.response_schema, dict):
            yield "json_schema", _schema(self.response_schema, "schema")
        if self.guided_json_object:
            yield _ANY_OBJECT
        if self.format in ("json", {"type": "json_object"}):
            yield _ANY_OBJECT
        elif self.format and isinstance(self.format, dict):
            yield "json_schema", _schema(self.format, "format")
        elif self.format and self.format != "text":
            hints.warn('format was passed over, since it is neither "json" nor a JSON Schema.')
        yield from (("regex", self.regex or None), ("regex", self.guided_regex), ("choice", self.guided_choice))
