"""What every route can reach."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from grpc import StatusCode
from starlette.requests import HTTPConnection

from vinotap import AsyncClient, VinotapError, names
from vinotap.v1 import budget_pb2
from vinotap.v1.generation_pb2 import GenerateRequest
from vinotap.v1.status_pb2 import TASK_EMBED, TASK_GENERATE, TASK_RERANK, Model
from vinotap_gateway.core import hints
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.options import GatewayOptions

Answer = TypeVar("Answer")

_REPLICA_PATIENCE_SECONDS = 3
_LONGEST_TIMEOUT_SECONDS = 365 * 86_400  # gRPC takes a deadline that overflows for one that has passed
_POWER_MODES = {
    "balanced": budget_pb2.POWER_MODE_BALANCED,
    "eco-battery": budget_pb2.POWER_MODE_ECO_BATTERY,
    "max-perf": budget_pb2.POWER_MODE_MAX_PERF,
}
_BUDGET_HEADERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "deadline_ms": (float, "a number"),
    "sla_latency_ms": (float, "a number"),
    "max_rank": (int, "a whole number from 1 to 16"),
    "power_mode": (lambda text: _POWER_MODES[text.lower()], f"one of {', '.join(_POWER_MODES)}"),
}


def client_of(request: HTTPConnection) -> AsyncClient:
    """A client that sends the caller's key, and the request's id and trace."""
    client: AsyncClient = request.app.state.client
    return client.with_metadata(request.state.metadata)


async def model_of(request: HTTPConnection, name: str, load: bool = False) -> Model:
    """The model that a request with this name gets. One that was never loaded has only its id, unless `load` is set."""
    client = client_of(request)
    listed = {model.id: model for model in await client.models()}
    if name not in listed:
        found = names.find(name, served := await client.served_models()).model.id
        suffix = names.split(name, served)[1].removesuffix(":latest")
        name = next(one for one in (found + suffix, found) if one in listed)
    if load and not listed[name].context_length:
        await _load(client, listed[name])
        return await model_of(request, name)
    return listed[name]


async def _load(client: AsyncClient, model: Model) -> None:
    """Loads a model by its task's smallest request. Unlike LoadModel, that needs no operator's key."""
    smallest: dict[int, Callable[[], Awaitable[object]]] = {
        TASK_GENERATE: lambda: client.tokenize("a", model=model.id),
        TASK_EMBED: lambda: client.embed("a", model=model.id),
        TASK_RERANK: lambda: client.rerank("a", ["a"], model=model.id),
    }
    for ask in (ask for task, ask in smallest.items() if not model.task or model.task == task):
        try:
            await ask()
            return
        except VinotapError as error:
            if error.reason != "UNSUPPORTED":  # its task was not known, and is another
                raise


def options_of(request: HTTPConnection) -> GatewayOptions:
    options: GatewayOptions = request.app.state.options
    return options


async def ask_each(
    client: AsyncClient, ask: Callable[..., Awaitable[Answer]], model: str | None = None
) -> dict[str, Answer | None]:
    """Calls a method on every replica, or on those with `model`. Gives each address's answer, or None for none."""

    async def answer_of(replica: AsyncClient) -> Answer | None:
        try:
            return await ask(replica, timeout=_REPLICA_PATIENCE_SECONDS)
        except VinotapError as error:
            if error.code is StatusCode.UNAUTHENTICATED:
                raise
            return None

    replicas = await client.replicas(model)
    return dict(zip((one.target for one in replicas), await asyncio.gather(*map(answer_of, replicas)), strict=True))


def with_budget(message: GenerateRequest, request: HTTPConnection) -> GenerateRequest:
    """Adds the budget that headers such as x-deadline-ms ask for. The service checks the ranges."""
    for name, (parse, expected) in _BUDGET_HEADERS.items():
        if (text := request.headers.get(header := f"x-{name.replace('_', '-')}")) is not None:
            try:
                setattr(message.budget, name, parse(text))
            except (ValueError, KeyError):
                raise ApiError(400, "invalid_value", f"{header} must be {expected}.", header) from None
    if message.budget.deadline_ms > 0:
        spent = 1000 * (time.monotonic() - request.state.received_at)
        message.budget.deadline_ms = max(message.budget.deadline_ms - spent, 0.001)
    return message


def timeout_of(request: HTTPConnection) -> float | None:
    """The seconds that x-deadline-ms has left. It is all the budget of a task that cannot trade quality for time."""
    for name in _BUDGET_HEADERS:
        if name != "deadline_ms" and (header := f"x-{name.replace('_', '-')}") in request.headers:
            hints.warn(f"{header} applies only to generation, and was passed over.")
    if (text := request.headers.get("x-deadline-ms")) is None:
        return None
    with suppress(ValueError):
        if 0 < (seconds := float(text) / 1000) < math.inf:
            left: float = seconds - (time.monotonic() - request.state.received_at)
            return min(max(left, 0), _LONGEST_TIMEOUT_SECONDS)
    raise ApiError(400, "invalid_value", "x-deadline-ms must be a number above 0.", "x-deadline-ms")
