"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig
from starlette.middleware.cors import CORSMiddleware

import vinotap
from vinotap_gateway import autocomplete, chat, operations, page, probes, statistics
from vinotap_gateway.access import GuardAccess
from vinotap_gateway.bodies import document_bodies
from vinotap_gateway.errors import install_error_handlers
from vinotap_gateway.metrics import HttpMetrics
from vinotap_gateway.observing import Observe
from vinotap_gateway.ollama import routes as ollama_routes
from vinotap_gateway.openai import routes as openai_routes
from vinotap_gateway.options import GatewayOptions, Keys
from vinotap_gateway.requests import GuardRequests


def create_app(options: GatewayOptions, keys: Keys, tls: grpc.ChannelCredentials | None = None) -> FastAPI:
    @asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        async with vinotap.AsyncClient(options.target, credentials=tls) as app.state.client:
            yield

    # FastAPI's own spans would hold query strings and the text of exceptions.
    quiet: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="vinotap", version=vinotap.__version__, lifespan=connected, redoc_url=None, telemetry=quiet)
    app.state.keys = keys
    app.state.options = options
    app.state.metrics = HttpMetrics()
    for routes in (openai_routes, ollama_routes, chat, autocomplete, probes, operations, statistics):
        app.include_router(routes.router)
    if not options.no_ui:
        app.include_router(page.router)
    install_error_handlers(app)
    document_bodies(app)
    # The last one added is the outermost.
    app.add_middleware(GuardRequests, options=options)
    app.add_middleware(GuardAccess, options=options, keys=keys)
    app.add_middleware(Observe, metrics=app.state.metrics)
    if options.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return app
