"""The routes for operators: health, telemetry, version, tenant, pool, statistics and metrics."""

import asyncio
import math
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

import vinotap
from vinotap import AsyncClient, names
from vinotap.v1 import status_pb2
from vinotap_gateway.core.context import ask_each, client_of
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.core.replies import plain

router = APIRouter(tags=["operations"])

_STATES = {status_pb2.STATE_READY: "ok", status_pb2.STATE_LOADING: "loading", status_pb2.STATE_STOPPING: "stopping"}
_LOAD = ("running", "waiting", "kv_blocks_used", "kv_blocks_total")
_RETRY = {"Retry-After": "5"}
_TOTALS = {
    "requests": "queue_wait_seconds_count",
    "completed": "request_seconds_count",
    **{name: f"{name}_total" for name in ("refusals", "errors", "timeouts", "cancellations")},
    **{name: f"{name}_total" for name in ("prompt_tokens", "cached_tokens", "generated_tokens")},
}
_TIMES = {"queue_wait_ms": "queue_ms", "ttft_ms": "ttft_ms", "total_ms": "total_ms", "tps": "tokens_per_second"}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def heartbeat() -> Response:
    """Ollama's clients ask this before anything else."""
    return Response("vinotap is running", media_type="text/plain")


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Response:
    """200 when a replica is serving, else 503."""
    own_key = request.app.state.keys.any_key()
    client = client_of(request).with_metadata({"authorization": f"Bearer {own_key}"} if own_key else {})
    try:
        statuses = [status for status in (await ask_each(client, AsyncClient.status)).values() if status]
        served = await client.served_models(timeout=3) if statuses else []
    except vinotap.VinotapError:  # the service wants a key that this gateway does not have
        if any((await ask_each(client, AsyncClient.is_serving)).values()):
            return JSONResponse({"status": "ok"})
        statuses = []
    if not statuses:
        return JSONResponse({"status": "unavailable", "detail": "The service does not answer."}, 503, _RETRY)
    status = max(statuses, key=lambda one: one.state == status_pb2.STATE_READY)
    # Why a model failed may name files on the server, so only a caller with a valid key is told.
    is_trusted = request.app.state.keys.tenant_of(request.state.metadata.get("authorization", "")) is not None
    body = {
        "status": _STATES.get(status.state, "unavailable"),
        "detail": status.detail or None,
        "model": status.model.id,
        "models": [_model(one, is_trusted or one.state == status_pb2.MODEL_STATE_LOADING) for one in served],
        "context_length": status.model.context_length or None,
        "device": status.model.device or None,
        "devices": list(status.devices),
        "load": {name: sum(getattr(one.load, name) for one in statuses) for name in plain(status.load)},
        "memory_bytes": sum(one.memory_bytes for one in statuses),
        "uptime_seconds": round(status.uptime_seconds, 3),
    }
    return JSONResponse(body) if status.state == status_pb2.STATE_READY else JSONResponse(body, 503, _RETRY)


@router.get("/health/telemetry")
async def telemetry(request: Request, model: str = "") -> Response:
    """Sensors, and a model's controller and ranks: of its first replica, and in `replicas` of each."""
    model = names.find(model, await client_of(request).served_models()).model.id
    answers = await ask_each(client_of(request), partial(AsyncClient.telemetry, model=model), model)
    if not (known := {address: _telemetry(answer) for address, answer in answers.items() if answer}):
        raise ApiError(503, "unavailable", "No replica is ready.", retry_after=5)
    replicas = [{"address": at, **one} for at, one in known.items()]
    return JSONResponse({"model": model, **next(iter(known.values())), "replicas": replicas})


@router.get("/version")
async def version() -> Response:
    """The gateway's release."""
    return JSONResponse({"version": vinotap.__version__})


@router.get("/tenant")
async def tenant(request: Request) -> Response:
    """Whose the caller's key is. The name is empty if there are no keys."""
    # The keys may be the gateway's or the service's.
    name = request.state.tenant or (await client_of(request).status(timeout=3)).tenant
    return JSONResponse({"tenant": name})


@router.get("/pool/status")
async def pool_status(request: Request) -> Response:
    """Each replica's load and models."""
    statuses = await ask_each(client_of(request), AsyncClient.status)
    replicas = [_replica(at, one or status_pb2.GetStatusResponse()) for at, one in statuses.items()]
    return JSONResponse({"replicas": replicas})


@router.get("/stats")
async def stats(request: Request) -> Response:
    """Totals over all replicas since each one's start, percentiles of each one's last 1,000 replies, and the latest."""
    client = client_of(request)
    by_replica, metrics = await asyncio.gather(
        ask_each(client, AsyncClient.stats), ask_each(client, AsyncClient.metrics)
    )
    answers = [answer for answer in by_replica.values() if answer]
    samples = [sample for families in metrics.values() for family in families or () for sample in family.samples]
    totals, labels = _totals(samples), filter(None, dict.fromkeys(one.labels.get("model") for one in samples))
    models = {name: _totals([one for one in samples if one.labels.get("model") == name]) for name in labels}
    # The replicas share one store.
    store = next((answer.conversations for answer in answers if answer.HasField("conversations")), None)
    totals |= {f"{kind}_conversations": store and getattr(store, kind) for kind in ("live", "expired")}
    timings = [timing for answer in answers for timing in answer.recent]
    recent = {
        name: _percentiles([value for timing in timings if (value := getattr(timing, field)) or name != "tps"])
        for name, field in _TIMES.items()
    }
    figures = {"totals": totals, "models": models, "recent": {"count": len(timings), **recent}}
    replies = sorted((reply for answer in answers for reply in answer.replies), key=lambda one: -one.age_seconds)
    return JSONResponse({"replicas": len(answers), **figures, "replies": list(map(_reply, replies))})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """The gateway's and the service's figures, for Prometheus."""
    by_replica = await ask_each(client_of(request), AsyncClient.metrics)
    return Response(request.app.state.metrics.render(by_replica), media_type=CONTENT_TYPE_LATEST)


def _totals(samples: list[status_pb2.MetricSample]) -> Json:
    return {key: int(sum(s.value for s in samples if s.name == f"vinotap_{name}")) for key, name in _TOTALS.items()}


def _percentiles(values: list[float]) -> Json:
    values.sort()
    return {f"p{p}": round(values[math.ceil(len(values) * p / 100) - 1], 3) if values else None for p in (50, 95, 99)}


def _reply(reply: status_pb2.RecentReply) -> Json:
    figures = {name: getattr(reply.timing, field) for name, field in _TIMES.items()}
    figures |= {"cached_share": reply.cached_share, "ago_s": reply.age_seconds}
    return {"model": reply.model, **{name: round(value, 3) for name, value in figures.items()}}


def _model(hosted: status_pb2.HostedModel, with_detail: bool = True) -> Json:
    detail = hosted.detail if with_detail else ""
    task, state = names.task_name(hosted.model), names.state_name(hosted)
    return {"name": hosted.model.id, "task": task, "state": state, "detail": detail or None}


def _replica(address: str, status: status_pb2.GetStatusResponse) -> Json:
    def process(of: status_pb2.GetStatusResponse | status_pb2.HostedModel) -> Json:
        return {"pid": of.pid or None, **{name: getattr(of.load, name) for name in _LOAD}}

    models = [{**_model(one), **process(one), "memory_bytes": one.memory_bytes} for one in names.hosted_by(status)]
    return {"address": address, "ready": status.state == status_pb2.STATE_READY, **process(status), "models": models}


def _telemetry(answer: status_pb2.GetTelemetryResponse) -> Json:
    parts = {"sensors": plain(answer.sensors), "controller": plain(answer.controller)}
    return {**parts, "ranks": list(map(plain, answer.ranks)), "picture_ms_per_token": answer.picture_ms_per_token}
