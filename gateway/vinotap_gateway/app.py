"""Puts the gateway together."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing

import grpc
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.telemetry import TelemetryConfig
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import vinotap
from vinotap_gateway import ui
from vinotap_gateway.core.access import GuardAccess
from vinotap_gateway.core.bodies import document_bodies
from vinotap_gateway.core.dialect import error_response
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.core.metrics import HttpMetrics
from vinotap_gateway.core.observing import Observe
from vinotap_gateway.core.paths import TidyPaths
from vinotap_gateway.core.replies import WARNINGS_HEADER
from vinotap_gateway.core.requests import GuardRequests
from vinotap_gateway.dialects import DIALECTS
from vinotap_gateway.markdown import routes as markdown
from vinotap_gateway.markdown.process import Renderer
from vinotap_gateway.options import GatewayOptions, Keys


def create_app(
    options: GatewayOptions,
    keys: Keys,
    tls: grpc.ChannelCredentials | None = None,
    via: Mapping[str, str] | None = None,
) -> FastAPI:
    @asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        async with vinotap.AsyncClient(options.target, credentials=tls, via=via) as app.state.client:
            with closing(Renderer()) as app.state.renderer:
                yield

    # FastAPI's own spans would hold query strings and the text of exceptions.
    quiet: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="vinotap", version=vinotap.__version__, lifespan=connected, redoc_url=None, telemetry=quiet)
    app.state.keys = keys
    app.state.options = options
    app.state.metrics = HttpMetrics()
    app.state.dialects = DIALECTS
    if not options.no_ui:  # first, so that the page takes "/"
        app.include_router(ui.router)
        app.include_router(markdown.router)
    for router in (router for dialect in DIALECTS for router in dialect.routers):
        app.include_router(router)
    for kind in (ApiError, vinotap.VinotapError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _handle)
    document_bodies(app)
    # The last one added is the outermost.
    app.add_middleware(GuardRequests, options=options)
    app.add_middleware(GuardAccess, options=options, keys=keys)
    app.add_middleware(Observe, metrics=app.state.metrics)
    app.add_middleware(TidyPaths)
    if options.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id", "Request-Id", WARNINGS_HEADER],
        )
    return app


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)
