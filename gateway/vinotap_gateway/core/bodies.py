"""Reads JSON bodies into pydantic models and on into protobuf requests, and describes those models in /docs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from fastapi import FastAPI, Request
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, from_json

from vinotap import limits
from vinotap.fairness import checkpoint
from vinotap.limits import MIB
from vinotap.v1.embedding_pb2 import EmbedRequest, RerankRequest
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap_gateway.core import hints
from vinotap_gateway.core.accounts import ACCOUNT, SMALL_BYTES, offload
from vinotap_gateway.core.context import options_of, with_budget
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions

Model = TypeVar("Model", bound=BaseModel)
Proto = TypeVar("Proto", bound=Message)
Result = TypeVar("Result")

_FEW_VALUES = 2000  # a body with more is parsed off the event loop, and counts for --max-buffered-mb
_VALUE_BYTES = 64  # the memory of a parsed value
_MOST_FIELDS = 1000  # each unknown one can cost an error or a warning
_OBJECT_WEIGHT = 25  # an object costs as much memory as this many numbers
_STRING_WEIGHT = 9  # with its comma, what protobuf counts. A string in a list may stand for an object, such as a part.
_SCHEMAS: dict[str, Any] = {}


def _fail_fast(schema: Any) -> None:
    """Stops every list and dict at its first error. Only one is reported, and a million would take seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        # In a schema these hold no schemas. In a table of fields they are the names of fields.
        skipped = ("default", "metadata", "config") if isinstance(schema.get("type"), str) else ()
        _fail_fast([value for key, value in schema.items() if key not in skipped])
    elif isinstance(schema, list):
        for one in schema:
            _fail_fast(one)


class Body(BaseModel):
    """A JSON object whose nulls and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        checkpoint()
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_FIELDS:
            raise ApiError(400, "limit_exceeded", f"An object in the body has more than {_MOST_FIELDS} fields.")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(handler.resolve_ref_schema(schema := handler(source)))
        return schema


def refuse_unsupported(body: BaseModel, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """`harmless` maps each known but unsupported field to the values that are allowed since they change nothing."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            raise ApiError(400, "unsupported", f"{name} is not supported by this server.", name)


def pass_over_hints(body: BaseModel, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """As `refuse_unsupported`, for fields that only hint. The reply warns of each."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            hints.pass_over(name)


async def read_request(
    request: Request, model: type[Model], to_proto: Callable[[Model], GenerateRequest]
) -> tuple[Model, GenerateRequest]:
    """The body, and its gRPC form with the budget headers applied. Every route that generates reads it this way."""
    body, message = await read_task(request, model, to_proto)
    return body, with_budget(message, request)


async def read_task(request: Request, model: type[Model], to_proto: Callable[[Model], Proto]) -> tuple[Model, Proto]:
    """The body, and its gRPC form."""
    return await translate(await _receive(request), model, to_proto, options_of(request))


async def read_body(request: Request, model: type[Model], if_empty: bytes = b"") -> Model:
    return await _read(await _receive(request) or if_empty, model, lambda body: body, options_of(request))


async def translate(
    data: bytes, model: type[Model], to_proto: Callable[[Model], Proto], options: GatewayOptions
) -> tuple[Model, Proto]:
    """Parses JSON, makes its protobuf request, and checks that against the same limits as the service does."""

    def convert(body: Model) -> tuple[Model, Proto]:
        require_limits(message := to_proto(body), options)
        return body, message

    return await _read(data, model, convert, options)


async def _read(data: bytes, model: type[Model], convert: Callable[[Model], Result], options: GatewayOptions) -> Result:
    is_small = len(data) <= SMALL_BYTES
    ACCOUNT.get().hold(len(data))
    values = await offload(lambda: _count_values(data, options), unless=is_small)
    if not (is_light := is_small and values <= _FEW_VALUES):
        ACCOUNT.get().hold(len(data) + values * _VALUE_BYTES)

    def work() -> tuple[Result, int]:
        parsed = _parse(data, options)
        if (weight := values + _STRING_WEIGHT * _count_listed_strings(parsed, options)) > options.max_values:
            raise limits.too_many_values(options)
        return convert(validated(parsed, model)), weight

    result, weight = await offload(work, unless=is_light)
    if not is_light:
        ACCOUNT.get().hold(len(data) + weight * _VALUE_BYTES)
    return result


def require_limits(message: Message, options: GatewayOptions) -> None:
    if isinstance(message, GenerateRequest | EmbedRequest | RerankRequest):
        limits.require_counts(message, options)
    checkpoint()
    limits.require_size(message.SerializeToString(), cast(Descriptor, message.DESCRIPTOR), options)


async def _receive(request: Request) -> bytes:
    # curl may send any content type. A browser must send JSON, since other types skip the CORS preflight.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError(415, "unsupported_media_type", "A request from a web page needs Content-Type: application/json.")
    return await take_body(request)


async def take_body(request: Request) -> bytes:
    ACCOUNT.get().require_no_overdraft()
    # GuardRequests sends the body in one message. `request.body()` would copy it and keep it until the reply ends.
    return cast(bytes, (await request.receive()).pop("body"))


def _parse(body: bytes, options: GatewayOptions) -> dict[str, Any]:
    try:
        data = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(options) from None
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return data


def validated(data: dict[str, Any], model: type[Model]) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        [first, *_] = error.errors(include_url=False, include_input=False)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
        problem = first["msg"].removeprefix("Value error, ")[:300]
        raise ApiError(400, "invalid_value", f"{param}: {problem}.", param) from None


def _count_values(body: bytes, options: GatewayOptions) -> int:
    """Counts values before parsing, since a parsed value takes thirty times its size in the body."""
    values = 0
    for start in range(0, len(body), MIB):  # in slices, to stop early and to let other threads run
        for mark, weight in (b",", 1), (b"[", 1), (b"{", _OBJECT_WEIGHT):
            if body.find(mark, start, start + MIB) >= 0:  # on a base64 image, far quicker than counting
                values += weight * body.count(mark, start, start + MIB)
        if values > options.max_values:
            raise limits.too_many_values(options)
    return values


def _count_listed_strings(data: dict[str, Any], options: GatewayOptions) -> int:
    """Also checks the depth, on the same walk."""
    level, strings = list[Any]([data]), 0
    for _ in range(options.max_json_depth):
        checkpoint()
        strings += sum(type(child) is str for parent in level if isinstance(parent, list) for child in parent)
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return strings
    raise _too_deep(options)


def _too_deep(options: GatewayOptions) -> ApiError:
    message = f"The JSON is nested deeper than {options.max_json_depth} (--max-json-depth)."
    return ApiError(400, "limit_exceeded", message)


def documented(model: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    _SCHEMAS.update(schema.pop("$defs", {}))
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def document_bodies(app: FastAPI) -> None:
    describe = app.openapi

    def with_schemas() -> dict[str, Any]:
        description = describe()
        description.setdefault("components", {}).setdefault("schemas", {}).update(_SCHEMAS)
        return description

    app.openapi = with_schemas  # type: ignore[method-assign]
