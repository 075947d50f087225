"""Gives each request an id, and counts, traces and logs it."""

import logging
import time

from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vinotap.metadata import REQUEST_ID
from vinotap.metadata import request_id as usable_id
from vinotap_gateway.core import hints
from vinotap_gateway.core.dialect import error_response
from vinotap_gateway.core.metrics import HttpMetrics

log = logging.getLogger(__name__)
tracer = trace.get_tracer(__name__)

_CALLER_LEFT = 499  # as nginx logs it


class Observe:
    """Leaves `received_at`, and the `metadata` for calls to the service, in the request's state."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers, began, status = Headers(scope=scope), time.monotonic(), _CALLER_LEFT
        request_id, method = usable_id(headers.get(REQUEST_ID, "")), scope.get("method", "GET")
        span = tracer.start_span(method, propagate.extract(headers), trace.SpanKind.SERVER, {"request_id": request_id})
        metadata = {REQUEST_ID: request_id}
        propagate.inject(metadata, trace.set_span_in_context(span))
        scope.setdefault("state", {}).update(received_at=began, metadata=metadata)
        hints.begin()

        async def watch(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (REQUEST_ID.encode(), request_id.encode())]
            elif message["type"] == "websocket.accept":
                status = 101
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            answered, status = status != _CALLER_LEFT, 500
            # Logged here and not by uvicorn: our log adds the request's id, and omits text that may quote a prompt.
            log.exception("A request failed", extra={"request_id": request_id})
            if scope["type"] == "http" and not answered:
                await error_response(scope, error)(scope, receive, watch)
        finally:
            # The label is the route's pattern. With the path, callers could create any number of time series.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            span.update_name(f"{method} {route}")
            span.set_attributes({"http.route": route, "http.response.status_code": status})
            span.end()
            only_reads = method in ("GET", "HEAD") or route == "/markdown"
            level = logging.DEBUG if only_reads and status in (200, 304, 503) else logging.INFO
            tags = {"request_id": request_id, "facts": {"ms": round(1000 * (time.monotonic() - began), 1)}}
            log.log(level, "%s %s %d", method, route, status, extra=tags)
