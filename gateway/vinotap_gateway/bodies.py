"""Reads JSON bodies into pydantic models, and describes those models in /docs."""

import asyncio
from collections.abc import Mapping
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import from_json

from vinotap_gateway.context import options_of
from vinotap_gateway.errors import ApiError
from vinotap_gateway.options import GatewayOptions

Model = TypeVar("Model", bound=BaseModel)

_SMALL_BODY_BYTES = 64 * 1024
_OBJECT_WEIGHT = 25
_SCHEMAS: dict[str, Any] = {}


class Body(BaseModel):
    """A null is as if absent, and so is a field that we do not know."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def refuse_unsupported(body: BaseModel, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """`harmless` has the extra fields that we know and cannot honour, each with the values that ask for nothing."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            raise ApiError(400, "unsupported", f"{name} is not supported by this server.", name)


async def read_body(request: Request, model: type[Model]) -> Model:
    # Any content type is taken, for curl's sake. But a page may post the other types from any origin without asking.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError(415, "unsupported_media_type", "A request from a web page needs Content-Type: application/json.")
    return await parse_body(await request.body(), model, options_of(request))


async def parse_body(body: bytes, model: type[Model], options: GatewayOptions) -> Model:
    if len(body) <= _SMALL_BODY_BYTES:
        return _parse(body, model, options)
    return await asyncio.to_thread(_parse, body, model, options)


def _parse(body: bytes, model: type[Model], options: GatewayOptions) -> Model:
    # Counted before parsing, which takes thirty times a small value's size in memory.
    if body.count(b",") + body.count(b"[") + _OBJECT_WEIGHT * body.count(b"{") > options.max_values:
        raise ApiError(400, "limit_exceeded", f"The request has more than {options.max_values} values (--max-values).")
    max_depth = options.max_json_depth
    too_deep = ApiError(400, "limit_exceeded", f"The JSON is nested deeper than {max_depth} (--max-json-depth).")
    try:
        data = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    if isinstance(messages := data.get("messages"), list) and len(messages) > options.max_messages:
        message = f"messages has {len(messages)} entries, and the limit is {options.max_messages} (--max-messages)."
        raise ApiError(400, "limit_exceeded", message, "messages")
    if _depth(data) > max_depth:
        raise too_deep
    try:
        return model.model_validate(data)
    except ValidationError as error:
        [first, *_] = error.errors(include_url=False, include_input=False)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
        problem = first["msg"].removeprefix("Value error, ")[:300]
        raise ApiError(400, "invalid_value", f"{param}: {problem}.", param) from None


def _depth(data: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([data])
    while level:
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    return depth


def documented(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    _SCHEMAS.update(schema.pop("$defs", {}))
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document_bodies(app: FastAPI) -> None:
    describe = app.openapi

    def with_schemas() -> dict[str, Any]:
        description = describe()
        description.setdefault("components", {}).setdefault("schemas", {}).update(_SCHEMAS)
        return description

    app.openapi = with_schemas  # type: ignore[method-assign]
