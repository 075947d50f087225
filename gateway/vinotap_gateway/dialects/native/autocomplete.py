"""/ws/autocomplete."""

import asyncio
import base64
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import JsonValue
from starlette.requests import HTTPConnection

from vinotap import VinotapError
from vinotap.v1.generation_pb2 import AutocompleteRequest
from vinotap_gateway.core.bodies import Body, translate
from vinotap_gateway.core.context import client_of, options_of
from vinotap_gateway.core.dialect import authorization_header
from vinotap_gateway.core.errors import ApiError, Json, as_api_error
from vinotap_gateway.core.fields import Cap

router = APIRouter()

_PROTOCOL, _KEY_PROTOCOL = "vinotap", "bearer."


def header_or_subprotocol(request: HTTPConnection) -> str:
    """A browser cannot set a header on a WebSocket, so it offers its key as a subprotocol, in base64url."""
    for protocol in () if authorization_header(request) else request.scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            with suppress(ValueError):
                return f"Bearer {base64.urlsafe_b64decode(protocol.removeprefix(_KEY_PROTOCOL) + '==').decode()}"
    return authorization_header(request)


class Keystroke(Body):
    type: Literal["ping"] | None = None
    context: str | None = None
    suffix: str = ""
    max_tokens: Cap | None = None
    id: JsonValue = None
    model: str = ""

    def to_proto(self) -> AutocompleteRequest:
        fields = self.model_dump(include={"context", "suffix", "max_tokens", "model"})
        return AutocompleteRequest(id=uuid.uuid4().hex, **fields)


class _Relay:
    """Holds the newest request only. Its stream to the service opens on demand, and again if it breaks."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._newest: AutocompleteRequest | None = None
        self._tag: Json = {}
        self._model = ""
        self._changed = asyncio.Condition()
        self._running: asyncio.Task[None] | None = None

    async def offer(self, request: AutocompleteRequest, tag: Json) -> None:
        if not self._running or self._model != request.model:  # another replica may have this model
            await self.stop()
            self._model, self._running = request.model, asyncio.create_task(self._run())
        self._newest, self._tag = request, tag
        async with self._changed:
            self._changed.notify_all()

    async def stop(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.gather(self._running, return_exceptions=True)

    async def _run(self) -> None:
        client, affinity, retried = client_of(self._socket), uuid.uuid4().hex, None
        while True:
            await self._next_after(None)
            try:
                async with aclosing(client.autocomplete(self._requests(), affinity=affinity)) as responses:
                    async for response in responses:
                        if self._newest and response.id == self._newest.id:
                            failure = response.failure.message
                            await self._answer({"error": failure} if failure else {"suggestion": response.suggestion})
                            if failure:  # the model may have failed or moved, so route the next request anew
                                break
            except VinotapError as error:
                if self._newest and self._newest is retried:
                    await self._answer({"error": str(as_api_error(error))})
                retried = self._newest

    async def _requests(self) -> AsyncIterator[AutocompleteRequest]:
        sent = None
        while True:
            yield (sent := await self._next_after(sent))

    async def _next_after(self, sent: AutocompleteRequest | None) -> AutocompleteRequest:
        async with self._changed:
            while self._newest is None or self._newest is sent:
                await self._changed.wait()
            return self._newest

    async def _answer(self, answer: Json) -> None:
        self._newest = None
        await self._socket.send_text(json.dumps({**answer, **self._tag}))


@router.websocket("/ws/autocomplete")
async def autocomplete(socket: WebSocket) -> None:
    await socket.accept(_PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None)
    relay = _Relay(socket)
    try:
        with suppress(WebSocketDisconnect):
            while (frame := await socket.receive())["type"] == "websocket.receive":
                await _obey(frame.get("bytes") or (frame.get("text") or "").encode(), socket, relay)
    finally:
        await relay.stop()


async def _obey(frame: bytes, socket: WebSocket, relay: _Relay) -> None:
    try:
        keystroke, request = await translate(frame, Keystroke, Keystroke.to_proto, options_of(socket))
    except (ApiError, VinotapError) as error:
        await socket.send_json({"error": str(error)})
        return
    tag = {} if keystroke.id is None else {"id": keystroke.id}
    if keystroke.type == "ping":
        await socket.send_json({"type": "pong"})
    elif keystroke.context is None:
        await socket.send_json({"error": "context is missing.", **tag})
    else:
        await relay.offer(request, tag)
