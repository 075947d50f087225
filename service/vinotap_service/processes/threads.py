"""Threads for short work on a caller's input. Work that could take long belongs in a helper, which can be killed."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from vinotap_service.processes.places import TENANT, Places, Usage

Result = TypeVar("Result")

_SIZE, _EACH, _ALONE = 8, 2, 6  # threads in all, of one tenant, and of a tenant with no other nearby
_threads = ThreadPoolExecutor(_SIZE, "input")
_NEARBY_SECONDS = 5


class _Sharing:
    def __init__(self) -> None:
        self._places, self._usage = Places(_SIZE, _EACH), Usage()
        self._lately: TTLCache[str, bool] = TTLCache(2, _NEARBY_SECONDS)  # the last two tenants

    async def start(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        self._lately[tenant := TENANT.get()] = True
        self._places.each = _EACH if len(self._lately) > 1 else _ALONE
        await self._places.take(tenant)
        # Python code on a thread takes the GIL from the event loop, so a busy tenant rests while others are served.
        if len(self._lately) > 1 and (rest := self._usage.excess(tenant)):
            try:
                await asyncio.sleep(rest)
            except asyncio.CancelledError:
                self._places.give_back(tenant)
                raise
        began, cpu_seconds = time.monotonic(), 0.0

        def timed() -> Result:
            nonlocal cpu_seconds
            before = time.thread_time()
            try:
                return work()
            finally:
                cpu_seconds = time.thread_time() - before

        def end(_: object) -> None:
            self._usage.count(tenant, began, cpu_seconds)
            self._places.give_back(tenant)

        running = asyncio.get_running_loop().run_in_executor(_threads, timed)
        running.add_done_callback(end)
        return running


_sharing: WeakKeyDictionary[asyncio.AbstractEventLoop, _Sharing] = WeakKeyDictionary()


async def on_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Unlike with `asyncio.to_thread`, one tenant's work never queues up before another's."""
    loop = asyncio.get_running_loop()
    sharing = _sharing.get(loop) or _sharing.setdefault(loop, _Sharing())
    # Shielded, since a caller's leaving does not free the thread.
    return await asyncio.shield(await sharing.start(lambda: function(*arguments)))
