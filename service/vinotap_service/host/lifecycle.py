"""One model's life: absent, loading, ready, draining, failed."""

import asyncio
import enum
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from vinotap_service.config.schema import ModelSettings
from vinotap_service.errors import Reason, RequestError, StartupError, gist
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.model import ModelCard, TaskModel
from vinotap_service.worker.client import model_failed

log = logging.getLogger(__name__)

_FIRST_BACKOFF, _LONGEST_BACKOFF, _STABLE_SECONDS = 0.5, 60.0, 60


class ModelState(enum.Enum):
    ABSENT = enum.auto()
    LOADING = enum.auto()
    READY = enum.auto()
    DRAINING = enum.auto()
    FAILED = enum.auto()


class NoRoomError(Exception):
    """The model does not fit, and no request needs it enough to unload another."""


class Changes:
    """Wakes whoever waits for a model's state or leases to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self, seconds: float = math.inf) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._event.wait()

    async def until(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        end = time.monotonic() + seconds
        while not condition() and (left := end - time.monotonic()) > 0:
            await self.next(left)


LeaseFuture = asyncio.Future[TaskModel | RequestError]
Opener = Callable[["HostedModel"], AbstractAsyncContextManager[TaskModel]]


class HostedModel:
    """Only `run` changes the state. The other methods say what is wanted, and wake it."""

    def __init__(self, settings: ModelSettings, metrics: Metrics, changes: Changes) -> None:
        self.settings = settings
        self.name = settings.name
        self._metrics = metrics
        metrics.add_model(self.name)
        self.starting = settings.serving.preload  # true until its load at start has succeeded or failed
        self.state = ModelState.LOADING if self.starting else ModelState.ABSENT
        self.activity = "Starting"
        self.failure = ""  # why it last failed, until it is ready again
        self.served: TaskModel | None = None
        self.card = ModelCard(self.name)  # outlasts an unload
        self.footprint = 0  # the bytes that it counts for under --max-loaded-mb
        self.last_used = 0.0
        self.leases: set[LeaseFuture] = set()
        self.waiting: set[LeaseFuture] = set()
        self._keep_alive: float | None = None
        self._wanted = False
        self._unloads = 0
        self._changes = changes

    @property
    def detail(self) -> str:
        return self.activity if self.state is ModelState.LOADING else self.failure

    @property
    def requests(self) -> int:
        """Those that hold it, or wait for it to load."""
        return 0 if self.starting else len(self.leases) + len(self.waiting)

    @property
    def idle_left(self) -> float:
        """The seconds until it unloads, if no request comes."""
        idle = self.settings.serving.idle_unload if self._keep_alive is None else self._keep_alive
        return math.inf if idle is None else idle - (0 if self.leases else time.monotonic() - self.last_used)

    def keep_alive(self, seconds: float) -> None:
        """Overrides --idle-unload, until the model unloads."""
        self._keep_alive = seconds

    def require_available(self) -> None:
        """Fails at once during start-up or a retry, so that the client can try another replica."""
        if self.state is ModelState.FAILED:
            raise self._refusal()
        if self.starting or self.failure:
            raise RequestError(Reason.MODEL_LOADING, f"The model {self.name} is loading. {self.activity}.")

    @asynccontextmanager
    async def lease(self, bound: AbstractAsyncContextManager[object]) -> AsyncIterator[TaskModel]:
        """The model stays loaded within the context. `bound` limits the wait for it to load."""
        future: LeaseFuture = asyncio.get_running_loop().create_future()
        try:
            if self.state is ModelState.READY and self.served:
                self.leases.add(future)
                answer: TaskModel | RequestError = self.served
            else:
                self.waiting.add(future)
                self._changes.notify()
                async with bound:
                    answer = await future
            if isinstance(answer, RequestError):
                raise answer
            yield answer
        finally:
            self.leases.discard(future)
            self.waiting.discard(future)
            self.last_used = time.monotonic()
            self._changes.notify()

    async def unload(self) -> None:
        """Returns once the running requests have ended, and the worker with them."""
        self._wanted, unloads = False, self._unloads
        self._changes.notify()
        await self._changes.until(lambda: self._unloads > unloads or self.state is ModelState.ABSENT)

    async def run(self, open_model: Opener, quiet_start: bool) -> None:
        """With `quiet_start`, a failure of the first load is left for the caller to report."""
        backoff = _FIRST_BACKOFF
        while True:
            await self._changes.until(lambda: self._wanted or bool(self.waiting))
            self._wanted = True
            self._enter(ModelState.LOADING)
            if await self._load_and_serve(open_model) > _STABLE_SECONDS:
                backoff = _FIRST_BACKOFF
            self.footprint, self.starting, self._unloads = 0, False, self._unloads + 1
            if self.state is ModelState.FAILED:
                if not (quiet_start and self._unloads == 1 and not self.card.family):
                    log.error("%s has failed, and is tried again in %g s: %s", self.name, backoff, self.failure)
                self._enter(ModelState.FAILED)
                await self._changes.until(lambda: bool(self.waiting) or not self._wanted, backoff)
                backoff = min(2 * backoff, _LONGEST_BACKOFF)
            if not self._wanted:
                self.failure, self._keep_alive, backoff = "", None, _FIRST_BACKOFF
                self._enter(ModelState.ABSENT)

    async def _load_and_serve(self, open_model: Opener) -> float:
        """Returns the seconds for which it served."""
        try:
            async with open_model(self) as served:
                began = time.monotonic()
                await self._serve(served)
                return time.monotonic() - began
        except NoRoomError:
            log.warning("%s does not fit under --max-loaded-mb now; its next request loads it", self.name)
            self._wanted = False
            self.answer_waiting(lambda: RequestError(Reason.OVERLOADED, "There is no room for the model."))
        except Exception as error:
            expected = isinstance(error, StartupError | RequestError)
            log.log(logging.DEBUG if expected else logging.ERROR, "The cause:", exc_info=True)
            self._fail(str(error).removesuffix(".") if expected else gist(error))
        return 0

    async def _serve(self, served: TaskModel) -> None:
        """Returns when the model has drained, or its worker has failed."""
        self.served, self.card, self.failure, self.starting = served, served.card, "", False
        self.last_used, crash = time.monotonic(), served.engine.failure
        crash.add_done_callback(lambda _: self._changes.notify())
        self._metrics.loads.labels(self.name).inc()
        # Leased before anything else can run, or another model could evict this one before it has served anyone.
        self.leases |= self.waiting
        self.answer_waiting(lambda: served)
        self._enter(ModelState.READY)
        try:
            while self._wanted and not crash.done() and (self.leases or self.idle_left > 0):
                await self._changes.next(math.inf if self.leases else self.idle_left)
            if not crash.done():
                self._wanted = False
                self._enter(ModelState.DRAINING)
                await self._changes.until(lambda: crash.done() or not self.leases)
        finally:
            self.served = None
        if crash.done() and self._wanted:
            self._fail(crash.result())
        else:
            log.info("Unloading %s", self.name)

    def _fail(self, why: str) -> None:
        self.failure = why
        self._metrics.failures.labels(self.name).inc()
        self._enter(ModelState.FAILED)
        self.answer_waiting(self._refusal)

    def _refusal(self) -> RequestError:
        """The Python client knows the last sentence, and then tries all other replicas."""
        return RequestError(Reason.MODEL_FAILED, f"{model_failed(self.name, self.failure)} The request was not run.")

    def answer_waiting(self, answer: Callable[[], TaskModel | RequestError]) -> None:
        waiting, self.waiting = self.waiting, set()
        for future in waiting:
            if not future.done():
                future.set_result(answer())

    def _enter(self, state: ModelState) -> None:
        self.state = state
        self._changes.notify()
