"""Health and metrics over plain HTTP, for proxies and probes that cannot speak gRPC."""

import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from vinotap_service.host.service import Service, State


class _Server(uvicorn.Server):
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
        if service.keys.tenant_of(request.headers.get("authorization", "")) is None:
            return PlainTextResponse("The API key is missing or wrong.\n", 401)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # HAProxy's own default for a check is OPTIONS.
    routes = [Route(path, health, methods=["GET", "OPTIONS", "POST"]) for path in ("/", "/health", "/health/haproxy")]
    app = Starlette(routes=[*routes, Route("/metrics", metrics)])
    config = uvicorn.Config(app, http="h11", ws="none", lifespan="off", log_config=None, access_log=False)
    await _Server(config).serve([listener])
