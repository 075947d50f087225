"""The service as a whole: what state it is in, and whom it admits."""

import asyncio
import enum
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vinotap_service.chat.reply.events import ChoiceEnd, Done, Event, Spending, Text, Usage
from vinotap_service.conversations.store import Store, StoreOptions
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.keys import Keys
from vinotap_service.limits import Limits
from vinotap_service.serving import suggestions
from vinotap_service.serving.bridge import EngineBridge
from vinotap_service.serving.exchange import Exchange
from vinotap_service.serving.governing import Governor, within_deadline
from vinotap_service.serving.meter import Meter
from vinotap_service.serving.metrics import Metrics, Occupancy
from vinotap_service.serving.request import Request, Wishes
from vinotap_service.serving.turns import Turns

if TYPE_CHECKING:  # the model stack takes seconds to import, and health must answer meanwhile
    from vinotap_service.serving.model import ServedModel

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 60
_POLL_SECONDS = 0.1


class State(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    STOPPING = enum.auto()


@dataclass(frozen=True, slots=True)
class _Ready:
    model: "ServedModel"
    engine: EngineBridge
    governor: Governor


class Service:
    """Lives on the event loop."""

    def __init__(self, model_name: str, limits: Limits, storage: StoreOptions, keys: Keys) -> None:
        self.model_name = model_name
        self.limits = limits
        self.keys = keys
        self.store = _open_store(storage)
        self.state = State.LOADING
        self.activity = "Starting"
        self.devices: list[str] = []
        self.started_at = time.monotonic()
        self.metrics = Metrics(self.occupancy)
        self._crash: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._turns = Turns(self.store, storage.store_mb)
        self._ready: _Ready | None = None
        self._admitted = 0

    def serve(self, model: "ServedModel") -> None:
        engine = EngineBridge(model.engine, self._crash.set_result)
        self._ready = _Ready(model, engine, Governor(model, engine))
        self.state, self.activity = State.READY, ""

    async def tend(self) -> Exception:
        """Does the chores of a ready service, and returns only if its engine is dead or stuck."""
        ready, limit = self._require_ready(), self.limits.stall_timeout
        chores = [asyncio.create_task(chore) for chore in (ready.governor.watch(), self._sweep())]
        try:
            while not self._crash.done() and ready.engine.step_seconds < limit:
                await asyncio.wait([self._crash], timeout=min(limit / 4, 1))
        finally:
            for chore in chores:
                chore.cancel()
        self.state, self.activity = State.STOPPING, "The engine has failed"
        stuck = TimeoutError(f"A step has run for over {limit:g} s (--stall-timeout).")
        return self._crash.result() if self._crash.done() else stuck

    async def drain(self, seconds: float) -> None:
        """Admits nobody, and gives those who are in some time to finish."""
        self.state, self.activity = State.STOPPING, "Shutting down"
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._admitted:
                    await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        """Ends every request with an error, so that no reply looks complete that is not."""
        await self.drain(0)
        if self._ready:
            await self._ready.engine.close(_shutting_down())

    @property
    def model(self) -> "ServedModel":
        return self._require_ready().model

    @property
    def governor(self) -> Governor:
        return self._require_ready().governor

    @property
    def queue_delay(self) -> float:
        return self._require_ready().engine.queue_delay

    def occupancy(self) -> Occupancy:
        if self._ready is None:
            return Occupancy()
        load, running = self._ready.engine.load, self._ready.engine.running_requests
        return Occupancy(running, self._admitted - running, load.blocks_used, load.blocks_total, load.preemptions)

    @contextmanager
    def admission(self, spare: int = 0) -> Iterator[None]:
        """Holds one of the `max_requests` places, or of `spare` more, or refuses at once."""
        self._require_ready()
        if self._admitted >= self.limits.max_requests + spare:
            message = f"The service is busy with {self._admitted} requests, its limit (--max-requests). Try again."
            raise RequestError(Reason.OVERLOADED, message)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def generate(self, request: Request) -> AsyncGenerator[tuple[Event, Meter], None]:
        """Call it within an admission."""
        ready, meter = self._require_ready(), Meter(self.metrics)
        request = ready.model.resolve(request)
        if request.conversation_id:
            events = self._turns.take(request, ready.model, meter, lambda whole: self._answer(ready, whole, meter))
        else:
            events = self._answer(ready, request, meter)
        async with aclosing(events):
            async for event in events:
                yield event, meter

    async def suggest(self, context: str, max_tokens: int, request: Request) -> tuple[str, Usage]:
        """Call it within an admission."""
        ready, meter, text = self._require_ready(), Meter(self.metrics), ""
        if max_tokens < 1:
            raise invalid("max_tokens", f"must be at least 1, not {max_tokens}")
        if context.strip():
            max_tokens = min(max_tokens, suggestions.MOST_TOKENS)
            strand = await asyncio.to_thread(ready.model.plan_suggestion, context, max_tokens, request)
            async with aclosing(Exchange(ready.engine, [strand], meter, self.limits).events()) as events:
                text = "".join([event.text async for event in events if isinstance(event, Text)])
        return text, meter.usage(0)

    async def _answer(self, ready: _Ready, request: Request, meter: Meter) -> AsyncGenerator[Event, None]:
        # The governor may plan a request several times, and a picture must be fetched only once.
        async with within_deadline(request.wishes):
            messages = await ready.model.with_files(request.messages)
        plan, stopped = await ready.governor.fit(replace(request, messages=messages)), False
        prompt_tokens = sum(len(strand.job.prompt.tokens) for strand in plan.strands)
        accepted = ready.model.accept(plan.request, prompt_tokens, len(plan.strands) * request.n)
        exchange = Exchange(ready.engine, plan.strands, meter, self.limits)
        async with aclosing(exchange.events(accepted)) as events:
            async for event in events:
                stopped = stopped or (isinstance(event, ChoiceEnd) and event.reason == "stop")
                if isinstance(event, Done):
                    if stopped and accepted.choices == 1:
                        ready.governor.note_length(event.usage.completion_tokens - event.usage.reasoning_tokens)
                    held = _held(request.wishes, event, accepted.choices, exchange.cut_short)
                    event = replace(event, spending=Spending(plan.rank, plan.given_up, held, exchange.cut_short))
                yield event

    async def _sweep(self) -> None:
        while True:
            try:
                await self.store.sweep()
            except RequestError as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _require_ready(self) -> _Ready:
        if self.state is State.STOPPING:
            raise _shutting_down()
        if self._ready is None:
            raise RequestError(Reason.MODEL_LOADING, f"The model is loading. {self.activity}.")
        return self._ready


def _held(wishes: Wishes, done: Done, choices: int, cut_short: bool) -> bool | None:
    """A deadline holds if the reply is in time and not empty; a latency target, if the tokens meet it on average."""
    verdicts = []
    if wishes.deadline_ms:
        in_time = time.monotonic() <= wishes.arrived + wishes.deadline_ms / 1000
        verdicts.append(in_time and (done.usage.completion_tokens > 0 or not cut_short))
    if wishes.sla_latency_ms and done.timing.tokens_per_second:
        verdicts.append(1000 * choices / done.timing.tokens_per_second <= wishes.sla_latency_ms)
    return all(verdicts) if wishes.deadline_ms or wishes.sla_latency_ms else None


def _open_store(options: StoreOptions) -> Store:
    """It connects at its first use, so that a store which is down costs only the conversations."""
    if options.store:
        from vinotap_service.conversations.redis import RedisStore

        return RedisStore(options.store, options)
    from vinotap_service.conversations.sqlite import SqliteStore

    return SqliteStore(options)


def _shutting_down() -> RequestError:
    return RequestError(Reason.SHUTTING_DOWN, "The service is shutting down.")
