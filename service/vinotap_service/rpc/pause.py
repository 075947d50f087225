"""Holds new calls back for a moment."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc


class Pause(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self.last_call_at = 0.0
        self._over: asyncio.Event | None = None

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if self._over:
            self.last_call_at = time.monotonic()
            await self._over.wait()
        return await continuation(details)

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._over, self.last_call_at = asyncio.Event(), time.monotonic()
        try:
            yield
        finally:
            self._over.set()
            self._over = None
