"""A lone replica's part in being replaced, and in replacing another. host/handover.py describes the steps."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from vinotap_service.config.schema import Settings
from vinotap_service.errors import Reason, RequestError, StartupError
from vinotap_service.host import handover
from vinotap_service.host.service import Service
from vinotap_service.host.supervised import EXIT_SECONDS
from vinotap_service.processes import ports
from vinotap_service.rpc.server import RpcServer

log = logging.getLogger(__name__)

_QUIET_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 0.5


def predecessor() -> handover.Predecessor | None:
    old: handover.Predecessor | None = json.loads(os.environ.get(handover.PREDECESSOR, "null"))
    return old


def report(service: Service) -> str:
    caches = {model.name: model.served.facts.cache_bytes for model in service.host.models if model.served}
    return json.dumps(handover.Report(loaded=list(caches), cache_bytes=sum(caches.values())))


async def load_like(old: handover.Predecessor, service: Service, settings: Settings) -> None:
    """Starts the service, with every model that `old` has loaded."""
    if not settings.operation.max_loaded_mb:  # its default is the memory that is free, once `old` has ended
        service.host.room += old["resident_bytes"]
    await service.start()
    for model in service.host.models:
        if model.name in old["loaded"]:
            try:
                async with model.lease(nullcontext()):
                    continue
            except RequestError as error:
                if error.reason is Reason.MODEL_FAILED:
                    raise StartupError(str(error)) from None


@contextmanager
def socket_to_bind(path: Path | None) -> Iterator[Path | None]:
    """gRPC deletes a Unix socket as it stops, by then the successor's. So each binds a name of its own, and renames."""
    if not (path and handover.REPLACEABLE in os.environ):
        yield path
        return
    yield (own := path.with_suffix(f".{os.getpid()}"))
    own.replace(path)


def take_over_ports() -> None:
    try:
        ports.take_over()
    except OSError as error:
        log.warning("Calls may fail as the old replica ends, since it still gets connections: %s", error.strerror)
    ports.stop_sharing()


async def retirement(service: Service, server: RpcServer, grace: float) -> None:
    """Returns once a successor has taken over, and the work is done. No request is refused meanwhile."""
    loop, replaced = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(handover.SHARE_PORTS, ports.share)
    loop.add_signal_handler(handover.KEEP_PORTS, ports.stop_sharing)
    loop.add_signal_handler(handover.RETIRE, replaced.set)
    await replaced.wait()
    await asyncio.sleep(handover.SETTLING_SECONDS)
    # gRPC cancels a call that crosses its GOAWAY. A caller who waits for a reply sends none, so replies are held back.
    # A greatest connection age would avoid the crossing, but each close can cut a long reply, with no upgrade too.
    with server.pause.holding():
        latest = time.monotonic() + _LONGEST_PAUSE_SECONDS
        while (now := time.monotonic()) < latest and (
            now < server.pause.last_call_at + _QUIET_SECONDS or any(model.requests for model in service.host.models)
        ):
            await asyncio.sleep(_QUIET_SECONDS / 10)
        stopped = asyncio.create_task(server.stop(grace + EXIT_SECONDS))
        await asyncio.sleep(_QUIET_SECONDS)
    await asyncio.wait([stopped], timeout=grace)
