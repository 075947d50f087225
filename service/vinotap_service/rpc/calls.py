"""What happens around every call: its caller is identified, and it is counted, traced and logged."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry import propagate, trace

from vinotap_service.errors import Reason, RequestError, gist
from vinotap_service.keys import Keys
from vinotap_service.rpc.errors import Context, abort
from vinotap_service.serving.metrics import Metrics
from vinotap_service.serving.service import Service

log = logging.getLogger(__name__)
tracer = trace.get_tracer(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# The caller's clock starts first, so its cancellation arrives just before the deadline does here.
_DEADLINE_SLACK_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    request_id: str
    facts: dict[str, float]  # for the log and the trace: figures only, never what was said


def tenant_in(metadata: Iterable[Any], keys: Keys) -> str:
    given = dict(tuple(metadata))
    if not keys.required:  # anyone may call, so a gateway's word is as good as any
        return str(given.get("x-vinotap-tenant", ""))
    tenant = keys.tenant_of(given.get("authorization", ""))
    if tenant is None:
        message = 'The API key is missing or wrong. Send it as "authorization: Bearer KEY".'
        raise RequestError(Reason.INVALID_API_KEY, message)
    return tenant


@asynccontextmanager
async def handling(method: str, context: Context, service: Service) -> AsyncIterator[Caller]:
    """Also turns a failure into a status."""
    metrics, began, outcome, facts = service.metrics, time.monotonic(), "ok", dict[str, float]()
    metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
    given = metadata.get("x-request-id", "")
    tags = {"request_id": given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex}
    span = tracer.start_span(method, propagate.extract(metadata), trace.SpanKind.SERVER, tags)
    metrics.requests.labels(method).inc()
    try:
        yield Caller(tenant_in(metadata.items(), service.keys), tags["request_id"], facts)
    except (asyncio.CancelledError, GeneratorExit):
        outcome = _count_departure(context, metrics)
        raise
    except Exception as error:
        if not isinstance(error, RequestError) and context.done():  # writing to a caller who has left
            outcome = _count_departure(context, metrics)
            return
        failure = as_request_error(error, method, tags["request_id"])
        outcome = failure.reason.name.lower()
        span.set_status(trace.StatusCode.ERROR, outcome)
        await abort(context, failure, metrics)
    finally:
        span.set_attributes({"outcome": outcome, **facts})
        span.end()
        milliseconds = round(1000 * (time.monotonic() - began), 1)
        level = logging.DEBUG if method in ("ListModels", "GetTelemetry") else logging.INFO
        log.log(level, "%s %s", method, outcome, extra={**tags, "facts": {"ms": milliseconds, **facts}})


def as_request_error(error: Exception, method: str, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", method, exc_info=error, extra={"request_id": request_id})
    return RequestError(Reason.INTERNAL, f"The service failed: {gist(error)}.")


def _count_departure(context: Context, metrics: Metrics) -> str:
    left = context.time_remaining()
    timed_out = left is not None and left < _DEADLINE_SLACK_SECONDS
    (metrics.timeouts if timed_out else metrics.cancellations).inc()
    return "timed out" if timed_out else "cancelled"
