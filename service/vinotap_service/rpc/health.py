"""grpc.health.v1, which is open to callers without a key. grpcio's own servicer has no limits."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from vinotap_service.rpc.errors import Context

NAME = "grpc.health.v1.Health"

_MOST_READERS = 4
_LARGEST_REQUEST = 1024
_WARY_SECONDS = 10  # after a larger request


class Health:
    def __init__(self, follow: Sequence[str], always: Sequence[str], timeout: float) -> None:
        """The services in `follow` have the server's state. Those in `always` serve even while it loads."""
        self._follow, self._always = {"", *follow}, set(always)
        self._timeout = timeout
        self._is_serving = False
        self._changed = asyncio.Event()
        self._readers = 0
        self._wary_until = 0.0

    def set_serving(self, serving: bool) -> None:
        self._is_serving = serving
        self._changed.set()
        self._changed = asyncio.Event()

    def add_to(self, server: grpc.aio.Server) -> None:
        """As streams, so that a request is read only when asked for."""
        write = HealthCheckResponse.SerializeToString
        methods: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(behave, None, write)
            for name, behave in (("Check", self._check), ("Watch", self._watch))
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, methods)])

    async def _check(self, requests: object, context: Context) -> None:
        if (name := await self._name_asked(context)) is None:
            return
        if (status := self._status(name)) == HealthCheckResponse.SERVICE_UNKNOWN:
            context.set_code(grpc.StatusCode.NOT_FOUND)
        else:
            await self._tell(context, status)

    async def _watch(self, requests: object, context: Context) -> None:
        name, told = await self._name_asked(context), None
        while name is not None:
            if (status := self._status(name)) == told:
                await self._changed.wait()
            elif not await self._tell(context, told := status):
                return

    def _status(self, name: str) -> Any:
        if name in self._follow:
            return HealthCheckResponse.SERVING if self._is_serving else HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse.SERVING if name in self._always else HealthCheckResponse.SERVICE_UNKNOWN

    async def _tell(self, context: Context, status: Any) -> bool:
        with suppress(TimeoutError, grpc.aio.InternalError):  # the caller does not read, or has left
            async with asyncio.timeout(self._timeout):
                await context.write(HealthCheckResponse(status=status))
                return True
        return False

    async def _name_asked(self, context: Context) -> str | None:
        """None if the call is refused.

        gRPC has one size limit for all methods, so any request may be huge. Few are read at once, and none just after
        a large one. A call that is not read gets the state of the whole server, which is what a probe asks for.
        """
        if self._readers >= _MOST_READERS or time.monotonic() < self._wary_until:
            return ""
        self._readers += 1
        try:
            async with asyncio.timeout(self._timeout):
                payload = await context.read()
            if isinstance(payload, bytes) and len(payload) <= _LARGEST_REQUEST:
                return HealthCheckRequest.FromString(payload).service
            self._wary_until = time.monotonic() + _WARY_SECONDS
            code, problem = grpc.StatusCode.INVALID_ARGUMENT, f"must have a request of up to {_LARGEST_REQUEST} bytes"
        except DecodeError:
            code, problem = grpc.StatusCode.INVALID_ARGUMENT, "is not a valid protobuf message"
        except TimeoutError:
            code, problem = grpc.StatusCode.DEADLINE_EXCEEDED, f"took more than {self._timeout:g} s (--header-timeout)"
        finally:
            self._readers -= 1
        context.set_code(code)
        context.set_details(f"The health check {problem}.")
        return None
