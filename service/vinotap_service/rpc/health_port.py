"""Health and metrics over plain HTTP, for proxies and probes that cannot speak gRPC."""

import socket
from contextlib import AbstractContextManager, nullcontext

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from vinotap_gateway.server.connections import PortLimits
from vinotap_gateway.server.listening import BoundedServer
from vinotap_service.host.service import Service, State
from vinotap_service.processes.open_files import connections_that_fit


class _Server(BoundedServer):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they are the service's


async def serve_health(service: Service, listener: socket.socket) -> None:
    """It answers on the service's own event loop, so a service that is stuck does not look healthy."""

    async def health(request: Request) -> Response:
        state = service.state
        # To HAProxy, 404 means "send nothing new, but let the streams finish".
        draining = state is State.STOPPING and request.url.path == "/health/haproxy"
        status = 200 if state is State.READY else 404 if draining else 503
        return JSONResponse({"status": "ok" if state is State.READY else state.name.lower()}, status)

    async def metrics(request: Request) -> Response:
        if (tenant := service.keys.tenant_of(authorization := request.headers.get("authorization", ""))) is None:
            return PlainTextResponse("The API key is missing or wrong.\n", 401)
        seen = service.metrics.seen_by(tenant, service.keys.is_operator(authorization))
        return Response(generate_latest(seen), media_type=CONTENT_TYPE_LATEST)

    # HAProxy's own default for a check is OPTIONS.
    routes = [Route(path, health, methods=["GET", "OPTIONS", "POST"]) for path in ("/", "/health", "/health/haproxy")]
    app = Starlette(routes=[*routes, Route("/metrics", metrics)])
    closing = [("connection", "close")]  # a probe on a kept connection would stay with a replica that was replaced
    most, timeout = connections_that_fit(service.limits.max_connections, ports=2), service.limits.header_timeout
    limits = PortLimits(most, header_timeout=timeout, progress_timeout=timeout)
    await _Server(app, limits, ws="none", lifespan="off", headers=closing).serve([listener])
