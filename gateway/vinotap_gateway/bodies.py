"""Reads JSON bodies into pydantic models, and describes those models in /docs."""

import asyncio
from collections.abc import Mapping
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import from_json

from vinotap_gateway import sizes
from vinotap_gateway.context import options_of
from vinotap_gateway.errors import ApiError
from vinotap_gateway.options import GatewayOptions

Model = TypeVar("Model", bound=BaseModel)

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
    # It comes whole from GuardRequests. `request.body()` would copy it, and keep it to the reply's end.
    return await parse_body((await request.receive()).pop("body"), model, options_of(request))


async def parse_body(body: bytes, model: type[Model], options: GatewayOptions) -> Model:
    if len(body) <= sizes.SMALL_BODY_BYTES:
        return _parse(body, model, options)
    return await asyncio.to_thread(_parse, body, model, options)


def _parse(body: bytes, model: type[Model], options: GatewayOptions) -> Model:
    sizes.require_few_values(body, options)
    try:
        data = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise sizes.too_deep(options) from None
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    sizes.require_within(data, options)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        [first, *_] = error.errors(include_url=False, include_input=False)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
        problem = first["msg"].removeprefix("Value error, ")[:300]
        raise ApiError(400, "invalid_value", f"{param}: {problem}.", param) from None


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
