"""What happens around every call: its caller is identified, and it is counted, traced and logged."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry import propagate, trace

from vinotap import VinotapError, metadata
from vinotap_service.errors import Reason, RequestError, gist
from vinotap_service.host.service import Service
from vinotap_service.keys import Keys
from vinotap_service.processes.places import TENANT
from vinotap_service.rpc.errors import Context, set_status
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.model import Caller

log = logging.getLogger(__name__)
tracer = trace.get_tracer(__name__)

_POLLED = ("ListModels", "ListHostedModels", "ListConversations", "GetTelemetry")
# The caller's clock starts first, so its cancellation arrives just before the deadline does here.
_DEADLINE_SLACK_SECONDS = 0.05


def identify(entries: Iterable[Any] | None, keys: Keys) -> Caller:
    given = dict(tuple(entries or ()))
    caller = Caller(exact_model=metadata.EXACT_MODEL in given)
    if not keys.required:  # anyone may call, so a gateway's word is as good as any
        caller.tenant = given.get(metadata.TENANT, "")
        caller.operator = not caller.tenant or metadata.OPERATOR in given
    elif (tenant := keys.tenant_of(authorization := given.get("authorization", ""))) is not None:
        caller.tenant, caller.operator = tenant, keys.is_operator(authorization)
    else:
        message = 'The API key is missing or wrong. Send it as "authorization: Bearer KEY".'
        raise RequestError(Reason.INVALID_API_KEY, message)
    return caller


@asynccontextmanager
async def handling(method: str, context: Context, service: Service) -> AsyncIterator[Caller]:
    """Also turns a failure into a status, and swallows it. The guard has checked the key."""
    began, outcome, given = time.monotonic(), "ok", dict[str, Any](tuple(context.invocation_metadata() or ()))
    caller = identify(given.items(), service.keys)
    TENANT.set(caller.tenant)
    tags = {"request_id": metadata.request_id(given.get(metadata.REQUEST_ID, ""))}
    caller.request_id = tags["request_id"]
    span = tracer.start_span(method, propagate.extract(given), trace.SpanKind.SERVER, tags)
    service.metrics.requests.labels(method).inc()
    try:
        yield caller
    except (asyncio.CancelledError, GeneratorExit):
        outcome = _count_departure(context, caller, service.metrics)
        raise
    except Exception as error:
        if not isinstance(error, RequestError | VinotapError) and context.done():  # writing to a caller who has left
            outcome = _count_departure(context, caller, service.metrics)
        else:
            outcome = refuse(context, error, service, caller)
            span.set_status(trace.StatusCode.ERROR, outcome)
    finally:
        facts: dict[str, Any] = {**caller.facts, **({"model": caller.model} if caller.model else {})}
        span.set_attributes({"outcome": outcome, **facts})
        span.end()
        facts = {"ms": round(1000 * (time.monotonic() - began), 1), **facts}
        level = logging.DEBUG if method in _POLLED else logging.INFO
        log.log(level, "%s %s", method, outcome, extra={**tags, "facts": facts})


def refuse(context: Context, error: Exception, service: Service, caller: Caller) -> str:
    """Returns the name of the reason."""
    failure = as_request_error(error, caller)
    service.metrics.count_failure(caller.model, failure.reason)
    set_status(context, failure)
    # A frame that names an error, as one that awaits a failed task does, forms a cycle with its traceback. The request
    # in those frames would stay until a collection, which Python schedules by objects and not by bytes.
    link: BaseException | None = error
    while link:
        link.__traceback__, link = None, link.__context__
    return failure.reason.name.lower()


def as_request_error(error: Exception, caller: Caller) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, VinotapError):  # from the checks that the gateway shares
        return RequestError(Reason[error.reason], error.message, error.field)
    log.error("A call failed", exc_info=error, extra={"request_id": caller.request_id})
    return RequestError(Reason.INTERNAL, f"The service failed: {gist(error)}.")


def _count_departure(context: Context, caller: Caller, metrics: Metrics) -> str:
    left = context.time_remaining()
    timed_out = left is not None and left < _DEADLINE_SLACK_SECONDS
    (metrics.timeouts if timed_out else metrics.cancellations).labels(caller.model).inc()
    return "timed out" if timed_out else "cancelled"
