"""The service as a whole: what state it is in, and whom it admits."""

import asyncio
import enum
import logging
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

from vinotap_service.budgets.sensors import Reading, Sensors
from vinotap_service.config.schema import Settings, StoreOptions
from vinotap_service.conversations.store import Store
from vinotap_service.errors import RequestError, invalid, making_progress, shutting_down
from vinotap_service.host.admission import place
from vinotap_service.host.lifecycle import HostedModel
from vinotap_service.host.loader import Loader
from vinotap_service.host.registry import Host
from vinotap_service.keys import Keys
from vinotap_service.models.tasks import Task
from vinotap_service.tasks.accounts import Accounts
from vinotap_service.tasks.generate.history import Conversations
from vinotap_service.tasks.generate.request import Budget
from vinotap_service.tasks.metrics import Metrics, Occupancy
from vinotap_service.tasks.model import Caller, Lease, ServedModel, TaskModel

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=TaskModel)

_SWEEP_SECONDS, _SENSE_SECONDS = 60, 1
_FOR_EVER_SECONDS = 10**9


class State(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    STOPPING = enum.auto()


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """The model that a call asks for."""

    name: str
    keep_alive_seconds: float | None = None
    force_load: bool = False  # retries a failed model at once


class Service:
    """Lives on the event loop."""

    def __init__(self, settings: Settings, keys: Keys, loader: Loader) -> None:
        self.limits = settings.limits
        self.keys = keys
        self.loader = loader
        self.store = _open_store(settings.conversations)
        self.conversations = Conversations(self.store, settings.conversations.store_mb)
        self.conversation_ttl = settings.conversations.conversation_ttl
        self.started_at = time.monotonic()
        self.reading = Reading()
        self._accounts = Accounts(keys, self.limits)
        self.metrics = Metrics(lambda: {model.name: occupancy_of(model) for model in self.host.models}, self._accounts)
        self.host: Host = Host(settings, self.metrics, loader)
        loader.helpers.watch(self.host.changes.notify)
        self._stopping = False
        self._chores: list[asyncio.Task[None]] = []

    @property
    def state(self) -> State:
        if self._stopping:
            return State.STOPPING
        models = self.host.models
        cannot_serve = self.loader.helpers.failure or all(one.failure for one in models)
        return State.LOADING if cannot_serve or any(one.starting for one in models) else State.READY

    @property
    def detail(self) -> str:
        starting = (one.activity for one in self.host.models if one.starting)
        # Without the causes, which may hold paths: a gateway shows this to callers with no key.
        failures = [f"{one.name} has failed." for one in self.host.models if one.failure]
        faults = " ".join([*failures, self.loader.helpers.failure]).strip()
        return "Shutting down" if self._stopping else next(starting, faults)

    async def start(self) -> None:
        """Raises StartupError if the default model cannot be loaded."""
        self._chores = [asyncio.create_task(chore) for chore in (self._sense(), self._sweep())]
        await self.host.start()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits up to `seconds` for the running ones."""
        self._stopping = True
        self.host.changes.notify()
        await self.host.changes.until(lambda: not any(model.requests for model in self.host.models), seconds)

    async def stop(self) -> None:
        await self.drain(0)
        for chore in self._chores:
            chore.cancel()
        await self.host.stop()

    def require_started(self) -> None:
        if self._stopping:
            raise shutting_down()
        for model in (one for one in self.host.models if one.starting):
            model.require_available()

    @asynccontextmanager
    async def lease(
        self, wanted: ModelRequest, caller: Caller, budget: Budget | None = None, spare: int = 0
    ) -> AsyncIterator[Lease]:
        """Admits a request and holds its generator, which it may first have to wait for. `spare` raises the limit."""
        model, suffix = await self.host.find_for(Task.GENERATE, wanted.name, caller.exact_model)
        async with self.hold(model, Task.GENERATE, wanted, caller, budget, spare) as served:
            yield Lease(cast(ServedModel, served), suffix)

    @asynccontextmanager
    async def lease_task(
        self, task: Task, kind: type[Model], wanted: ModelRequest, caller: Caller, budget: Budget | None = None
    ) -> AsyncIterator[Model]:
        """The same for any other task, whose models are of the class `kind`."""
        model, suffix = await self.host.find_for(task, wanted.name, caller.exact_model)
        async with self.hold(model, task, wanted, caller, budget) as served:
            if suffix:
                raise invalid("model", f"ends in {suffix}, which is only for models that generate text")
            assert isinstance(served, kind)
            yield served

    @asynccontextmanager
    async def hold(
        self,
        model: HostedModel,
        task: Task | None,
        wanted: ModelRequest,
        caller: Caller,
        budget: Budget | None = None,
        spare: int = 0,
    ) -> AsyncIterator[TaskModel]:
        """With no `task`, any model will do."""
        caller.model = model.name
        if task:
            self.host.require_task(model, task)
        keep_alive = wanted.keep_alive_seconds if caller.operator and len(self.host.models) > 1 else None
        if math.isnan(keep_alive or 0):
            raise invalid("keep_alive_seconds", "must be a number")
        if self._stopping:
            raise shutting_down()
        if not wanted.force_load:
            model.require_available()
        # Requests that wait for another model to load take no place from this one.
        admitted = len(model.waiting) + sum(len(one.leases) for one in self.host.models)
        with place(self._accounts, caller.tenant, admitted, self.limits.max_requests + spare, caller.is_admitted):
            async with model.lease(self._bound(budget or Budget())) as served:
                if task:  # it may not have been known before
                    self.host.require_task(model, task)
                if keep_alive is not None:
                    model.keep_alive(keep_alive if 0 <= keep_alive < _FOR_EVER_SECONDS else math.inf)
                yield served

    @asynccontextmanager
    async def _bound(self, budget: Budget) -> AsyncIterator[None]:
        async with making_progress(self.limits.progress_timeout), budget.waiting_for("its model to load"):
            yield

    async def _sense(self) -> None:
        # One thread, since psutil measures CPU time from each thread's own last call.
        sensors, thread = Sensors(), ThreadPoolExecutor(1, "sensors")
        await asyncio.wrap_future(thread.submit(sensors.read))
        while True:
            await asyncio.sleep(_SENSE_SECONDS)
            self.reading = await asyncio.wrap_future(thread.submit(sensors.read))
            for model in self.host.models:
                if isinstance(model.served, ServedModel):
                    model.served.adjust_rank(self.reading.pressure, _SENSE_SECONDS)

    async def _sweep(self) -> None:
        while True:
            try:
                await self.store.sweep()
            except RequestError as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)


def occupancy_of(model: HostedModel) -> Occupancy:
    if not (served := model.served):
        return Occupancy(waiting=model.requests)
    step, running = served.engine.last_step, served.engine.running_requests
    return Occupancy(running, model.requests - running, step.blocks_used, served.facts.blocks, served.engine.pid)


def _open_store(options: StoreOptions) -> Store:
    """It connects at its first use, so that a store which is down costs only the conversations."""
    if options.store:
        from vinotap_service.conversations.redis import RedisStore

        return RedisStore(options.store, options)
    from vinotap_service.conversations.sqlite import SqliteStore

    return SqliteStore(options)
