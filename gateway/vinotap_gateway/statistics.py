"""GET /stats."""

import asyncio
import math

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from vinotap import AsyncClient
from vinotap_gateway.context import ask_each, client_of
from vinotap_gateway.streams import Json

router = APIRouter(tags=["operations"])

_TOTALS = {
    "requests": "queue_wait_seconds_count",
    "completed": "request_seconds_count",
    **{name: f"{name}_total" for name in ("refusals", "errors", "timeouts", "cancellations")},
    **{name: f"{name}_total" for name in ("prompt_tokens", "cached_tokens", "generated_tokens")},
}
_TIMES = {"queue_wait_ms": "queue_ms", "ttft_ms": "ttft_ms", "total_ms": "total_ms", "tps": "tokens_per_second"}


@router.get("/stats")
async def stats(request: Request) -> Response:
    """Totals over all replicas since each one's start, and percentiles over each one's last 1,000 replies."""
    client = client_of(request)
    by_replica, metrics = await asyncio.gather(
        ask_each(client, AsyncClient.stats), ask_each(client, AsyncClient.metrics)
    )
    answers = [answer for answer in by_replica.values() if answer]
    samples = [sample for families in metrics.values() for family in families or () for sample in family.samples]
    totals: Json = {
        name: int(sum(one.value for one in samples if one.name == f"vinotap_{metric}"))
        for name, metric in _TOTALS.items()
    }
    # The replicas share one store.
    store = next((answer.conversations for answer in answers if answer.HasField("conversations")), None)
    totals |= {f"{kind}_conversations": store and getattr(store, kind) for kind in ("live", "expired")}
    timings = [timing for answer in answers for timing in answer.recent]
    recent = {
        name: _percentiles([value for timing in timings if (value := getattr(timing, field)) or name != "tps"])
        for name, field in _TIMES.items()
    }
    return JSONResponse({"replicas": len(answers), "totals": totals, "recent": {"count": len(timings), **recent}})


def _percentiles(values: list[float]) -> Json:
    values.sort()
    return {f"p{p}": round(values[math.ceil(len(values) * p / 100) - 1], 3) if values else None for p in (50, 95, 99)}
