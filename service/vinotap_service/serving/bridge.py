"""Connects the engine's thread to asyncio."""

import asyncio
import time
from collections.abc import Callable

from vinotap_service.engine.core import Engine, Load, Updates
from vinotap_service.engine.job import Failed, Job, Started, Update
from vinotap_service.engine.thread import EngineThread

Inbox = asyncio.Queue[tuple[Job, Update]]

_STOP_SECONDS = 3
_BACKLOG = 1024  # updates that a reader may be behind, before its work pauses


class EngineBridge:
    """Use it from the event loop only. Each job's updates go to the inbox that it was submitted with."""

    def __init__(self, engine: Engine, crashed: Callable[[Exception], None]) -> None:
        loop = asyncio.get_running_loop()
        self._inboxes: dict[Job, Inbox] = {}
        self.submitted: dict[Job, float] = {}  # when, for each job that is not paused
        self._unstarted: dict[Job, float] = {}
        self._closed_by: Exception | None = None
        self._crashed = crashed
        self._thread = EngineThread(
            engine,
            deliver=lambda updates: loop.call_soon_threadsafe(self._route, updates),
            crashed=lambda error: loop.call_soon_threadsafe(self._crash, error),
        )

    @property
    def load(self) -> Load:
        return self._thread.load

    @property
    def running_requests(self) -> int:
        return len({self._inboxes[job] for job in self.load.running if job in self._inboxes})

    @property
    def queue_delay(self) -> float:
        return time.monotonic() - min(self._unstarted.values()) if self._unstarted else 0

    @property
    def step_seconds(self) -> float:
        """How long the present step has run."""
        return time.monotonic() - began if (began := self._thread.step_began) else 0

    def submit(self, job: Job, inbox: Inbox) -> None:
        if self._closed_by:
            inbox.put_nowait((job, Failed(self._closed_by)))
        else:
            self._inboxes[job] = inbox
            self.submitted[job] = self._unstarted[job] = time.monotonic()
            self._thread.submit(job)

    def caught_up(self, job: Job) -> None:
        if job in self._inboxes and job not in self.submitted:
            self.submitted[job] = time.monotonic()
            self._thread.set_paused(job, False)

    def end_choice(self, job: Job, choice: int) -> None:
        self._thread.cancel(job, choice)

    def withdraw(self, job: Job) -> None:
        """Must follow every `submit`. Stops whatever is left of the job."""
        self.submitted.pop(job, None)
        self._unstarted.pop(job, None)
        if self._inboxes.pop(job, None):
            self._thread.cancel(job)

    async def close(self, cause: Exception) -> None:
        self._fail_all(cause)
        await asyncio.to_thread(self._thread.stop, _STOP_SECONDS)

    def _route(self, updates: Updates) -> None:
        for job, update in updates:
            if inbox := self._inboxes.get(job):
                inbox.put_nowait((job, update))
                if isinstance(update, Started):
                    del self._unstarted[job]
                if inbox.qsize() > _BACKLOG and job in self.submitted:
                    del self.submitted[job]
                    self._thread.set_paused(job, True)

    def _crash(self, error: Exception) -> None:
        self._fail_all(error)
        self._crashed(error)

    def _fail_all(self, cause: Exception) -> None:
        self._closed_by = cause
        self._route([(job, Failed(cause)) for job in self._inboxes])
        self._inboxes.clear()
