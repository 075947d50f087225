"""A whole service in the test's own process: real weights and real stages, with threads in place of child processes."""

import asyncio
import gc
import os
import queue
import socket
import tempfile
import threading
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property

import httpx

import vinotap
from tests.support.servers import CACHE_DIR, Probes
from vinotap.errors import translate
from vinotap_gateway.app import create_app
from vinotap_service.cli.gateway import gateway_options
from vinotap_service.cli.main import parse
from vinotap_service.config.sources import read_settings
from vinotap_service.conversations.sqlite import SqliteStore
from vinotap_service.host.loader import Loader
from vinotap_service.host.service import Service
from vinotap_service.keys import Keys
from vinotap_service.processes.channel import Channel, Child, run_child
from vinotap_service.processes.helpers import Helpers
from vinotap_service.rpc.server import SERVICERS, RpcServer


class LocalService(Probes):
    """Takes the arguments of `vinotap serve`, and stands in for a `Server` that is ready.

    `client` calls the servicers directly. `http` calls the gateway's app, which reaches them through real gRPC.
    """

    def __init__(self, *arguments):
        self._exits = AsyncExitStack()
        folder = self._exits.enter_context(tempfile.TemporaryDirectory())
        words = ["serve", *arguments, "--cache-dir", CACHE_DIR, "--data-dir", folder]
        parsed, flags = parse(list(map(str, words)))
        self._settings = read_settings("serve", flags, parsed.models)
        self._target = f"unix:{folder}/grpc"

    def __enter__(self):
        try:
            _run(self._start())
        except BaseException:
            self.__exit__()
            raise
        finally:
            gc.unfreeze()  # the worker froze all of this process's objects, as if they were its own
        return self

    def __exit__(self, *exception):
        _run(self._exits.aclose())

    @cached_property
    def http(self):
        return httpx.Client(base_url="http://127.0.0.1", transport=_AppTransport(_run(self._start_gateway())))

    @property
    def grpc_target(self):
        """For calls through real gRPC, and so through the guard."""
        assert self.http  # which starts the gRPC server
        return self._target

    async def _start(self):
        keys = Keys(self._settings.security.api_key, self._settings.security.api_key_file)
        self._service = Service(self._settings, keys, _ThreadLoader(self._settings, Helpers()))
        if isinstance(store := self._service.store, SqliteStore):
            # A real service's exit ends this thread. Here a sweep could go on writing while the folder is removed.
            self._exits.push_async_callback(asyncio.to_thread, store._file._thread.shutdown)
        self._exits.push_async_callback(self._service.stop)
        self.client = self._exits.enter_context(_DirectClient(self._target, self._service))
        await self._service.start()

    async def _start_gateway(self):
        server = RpcServer(self._service)
        await server.start({self._target: None})
        self._exits.push_async_callback(server.stop)
        await server.set_serving(True)
        app = create_app(replace(gateway_options(self._settings), target=(self._target,)), self._service.keys)
        await self._exits.enter_async_context(app.router.lifespan_context(app))
        return app


@cache
def _loop():
    """One for all services, since gRPC's asyncio API shares a single poller between the loops of a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="services", daemon=True).start()
    return loop


def _run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class _ThreadLoader(Loader):
    async def start_child(self, role, function):
        ours, theirs = socket.socketpair()

        def main():
            with theirs, suppress(ConnectionError):
                run_child(function, Channel(theirs))
                theirs.shutdown(socket.SHUT_RDWR)  # the channel's file would keep it open

        def end():
            thread.join()  # a thread cannot be killed, but it returns once its channel is closed
            return 0

        (thread := threading.Thread(target=main, name=role, daemon=True)).start()
        return Child(os.getpid(), *await asyncio.open_unix_connection(sock=ours), end)


class _DirectClient(vinotap.Client):
    """The real client, except that a call goes straight to its servicer, and so passes no guard."""

    def __init__(self, target, service):
        super().__init__(target)
        self._servicers = [servicer(service) for servicer, _ in SERVICERS.values()]

    def _start(self, attempt, method, request, key):
        [handler] = [getattr(servicer, method) for servicer in self._servicers if hasattr(servicer, method)]
        call = _Call(handler, _read(request) if method == "Autocomplete" else request, self._with({}))
        return call if method in ("Generate", "Autocomplete", "Transcribe") else call.result()


async def _read(requests):
    while request := await asyncio.to_thread(next, requests, None):
        yield request


class _Call:
    """To the servicer it is the context, and to the client the call."""

    def __init__(self, handler, request, metadata):
        self._metadata = metadata
        self._code = self._details = self._trailers = None
        self._written = queue.SimpleQueue()
        self._cancelled = False
        self._future = asyncio.run_coroutine_threadsafe(handler(request, self), _loop())
        self._future.add_done_callback(lambda _: self._written.put(None))

    def __iter__(self):
        yield from iter(self._written.get, None)
        self.result()

    def result(self):
        response = self._future.result()
        if self._code:
            raise translate(self)
        return response

    def cancel(self):
        self._cancelled = self._future.cancel()

    def code(self):
        return self._code

    def details(self):
        return self._details

    def trailing_metadata(self):
        return self._trailers

    async def write(self, response):
        self._written.put(response)

    def invocation_metadata(self):
        return self._metadata

    def time_remaining(self):
        return None

    def done(self):
        return self._cancelled

    def set_code(self, code):
        self._code = code

    def set_details(self, details):
        self._details = details

    def set_trailing_metadata(self, trailers):
        self._trailers = trailers


class _AppTransport(httpx.BaseTransport):
    """A streamed reply arrives whole, so a test of timing or of leaving early needs a `Server`."""

    def __init__(self, app):
        self._transport = httpx.ASGITransport(app)

    def handle_request(self, request):
        async def exchange():
            response = await self._transport.handle_async_request(request)
            return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())

        request.read()
        return _run(exchange())
