"""/ws/autocomplete."""

import asyncio
import base64
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import Field, field_validator
from pydantic_core import to_json
from starlette.requests import HTTPConnection

from vinotap import VinotapError
from vinotap.v1.generation_pb2 import AutocompleteRequest
from vinotap_gateway.core.accounts import ACCOUNT, SMALL_BYTES
from vinotap_gateway.core.bodies import Body, translate
from vinotap_gateway.core.context import client_of, options_of
from vinotap_gateway.core.dialect import authorization_header
from vinotap_gateway.core.errors import ApiError, Json, as_api_error
from vinotap_gateway.core.fields import Cap

router = APIRouter()

_PROTOCOL, _KEY_PROTOCOL = "vinotap", "bearer."
_LONGEST_LABEL = 4096  # a socket keeps its last id and model while it is idle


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
    id: Any = None
    model: str = Field(default="", max_length=_LONGEST_LABEL)

    @field_validator("id")
    @classmethod
    def _is_short(cls, value: Any) -> Any:
        if len(to_json(value)) > _LONGEST_LABEL:
            raise ValueError(f"is longer than {_LONGEST_LABEL} bytes")
        return value

    def to_proto(self) -> AutocompleteRequest:
        fields = self.model_dump(include={"context", "suffix", "max_tokens", "model"})
        return AutocompleteRequest(id=uuid.uuid4().hex, **fields)


class _Relay:
    """Holds the newest request only. Its stream to the service opens on demand, and again if it breaks."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._newest: AutocompleteRequest | None = None
        self._memory = ACCOUNT.get().memory.another()
        self._tag: Json = {}
        self._model = ""
        self._changed = asyncio.Condition()
        self._running: asyncio.Task[None] | None = None

    async def offer(self, request: AutocompleteRequest, tag: Json) -> None:
        # Another replica may have this model. A stream keeps its first and last request, so a large one has its own.
        size = request.ByteSize()
        if not self._running or self._model != request.model or self._memory.size or size > SMALL_BYTES:
            await self.stop()
            if size > SMALL_BYTES:
                ACCOUNT.get().hold(0)
                ACCOUNT.get().hold(size, self._memory)
            self._model, self._running = request.model, asyncio.create_task(self._run())
        self._newest, self._tag = request, tag
        async with self._changed:
            self._changed.notify_all()

    async def stop(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.gather(self._running, return_exceptions=True)
        self._running = self._newest = None
        self._memory.resize(0)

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
                            # After a failure the model may have moved, so the next request is routed anew.
                            if failure or self._memory.size:
                                break
            except VinotapError as error:
                if self._newest and self._newest is retried:
                    await self._answer({"error": str(as_api_error(error))})
                retried = self._newest
            if self._memory.size and not self._newest:
                self._memory.resize(0)
                self._running = None
                return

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
                # Popped, since the server and this loop would keep the message until the next one.
                await _obey(frame.pop("bytes", None) or (frame.pop("text", None) or "").encode(), socket, relay)
                ACCOUNT.get().hold(0)
                await asyncio.sleep(0)  # a queue of messages would not let other callers in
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
        try:
            await relay.offer(request, tag)
        except ApiError as error:
            await socket.send_json({"error": str(error), **tag})
