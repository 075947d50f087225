"""Renders in a child process. Some texts take many seconds, and a thread could not be interrupted."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

_COMMAND = sys.executable, "-P", "-m", "vinotap_gateway.markdown"


class Renderer:
    """The process starts with the first text, and ends with the gateway."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._process: subprocess.Popen[bytes] | None = None
        self._tenants: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def render(self, text: str, tenant: str) -> str | None:
        """None for a text that takes too long. Tenants take turns, since each has one text in the queue."""
        async with self._tenants.setdefault(tenant, asyncio.Lock()):
            return await asyncio.wrap_future(self._thread.submit(self._exchange, text))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        if self._process:
            self._process.communicate()

    def _exchange(self, text: str) -> str | None:
        if not self._process or self._process.poll() is not None:
            # In its own session, so that a signal from the terminal reaches only the gateway.
            self._process = subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(f"{json.dumps(text)}\n".encode())
        self._process.stdin.flush()
        html: str | None = json.loads(self._process.stdout.readline())
        return html
