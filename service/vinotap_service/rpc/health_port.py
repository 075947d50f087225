"""Health and metrics over plain HTTP, for proxies and probes that cannot speak gRPC."""

import asyncio
import json
import re
import socket
from contextlib import closing, suppress
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vinotap_service.serving.service import Service, State

_PATIENCE_SECONDS = 10


async def serve_health(service: Service, listener: socket.socket) -> asyncio.Server:
    """It answers on the service's own event loop, so a service that is stuck does not look healthy."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                method, target, rest = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                key = re.search(rb"(?im)^authorization:(.*)$", rest)
                status, kind, body = _page(service, target.partition(b"?")[0], key[1].decode() if key else "")
                head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
                head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    return await asyncio.start_server(answer, sock=listener)


def _page(service: Service, path: bytes, authorization: str) -> tuple[HTTPStatus, str, bytes]:
    if path == b"/metrics":
        if service.keys.tenant_of(authorization) is None:
            return HTTPStatus.UNAUTHORIZED, "text/plain", b"The API key is missing or wrong.\n"
        return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(service.metrics.registry)
    if path not in (b"/health", b"/health/haproxy", b"/"):
        return HTTPStatus.NOT_FOUND, "text/plain", b"This port serves /health and /metrics.\n"
    ready = service.state is State.READY
    body = json.dumps({"status": "ok" if ready else service.state.name.lower()}).encode()
    if path == b"/health/haproxy" and service.state is State.STOPPING:
        return HTTPStatus.NOT_FOUND, "application/json", body  # to HAProxy, "let its streams finish"
    return HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE, "application/json", body
