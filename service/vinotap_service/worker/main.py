"""The worker process: loads one model, and serves the service's messages until it is killed."""

import gc
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from vinotap_service.budgets.costs import CostModel
from vinotap_service.config.schema import Serving
from vinotap_service.engine.core import Engine, Load, Updates
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Failed, Job
from vinotap_service.engine.runner import Draft
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.engine.thread import EngineThread
from vinotap_service.engine.unique_items import UniqueItems
from vinotap_service.models.capabilities import Capability
from vinotap_service.models.loading import LoadedModel, load_draft, load_model
from vinotap_service.models.runtime import memory
from vinotap_service.models.runtime.devices import encode_sample
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.processes.channel import Channel, sendable
from vinotap_service.resources import MIB
from vinotap_service.worker import protocol

log = logging.getLogger(__name__)


def main(channel: Channel) -> None:
    settings, variants, adapters = channel.receive()
    loaded = load_model(settings.options, channel.send, variants, adapters)
    worker = Worker(channel, loaded, load_draft(loaded, settings.options, channel.send), settings.serving)
    gc.collect()
    gc.freeze()  # a later collection stops every stream, and need not visit all that was imported
    memory.give_back()
    worker.serve()


def new_engine(
    loaded: LoadedModel, serving: Serving, costs: CostModel | None = None, draft: Draft | None = None
) -> Engine:
    config = SchedulerConfig(serving.step_tokens, serving.max_sequences, speculation=serving.speculation)
    tile_cache_bytes = serving.image_cache_mb * MIB // 2
    return Engine(loaded.runner, loaded.runner.scheduler_config(config), tile_cache_bytes, costs, draft)


class Worker:
    """Messages are read on the caller's thread, steps run on the engine's, and grammars compile on a third."""

    def __init__(self, channel: Channel, loaded: LoadedModel, draft: Draft | None, serving: Serving) -> None:
        self._channel = channel
        self._loaded = loaded
        self._costs = _probe_costs(loaded)
        self._engine = new_engine(loaded, serving, self._costs, draft)
        self._jobs: dict[int, Job] = {}
        self._ids: dict[Job, int] = {}
        self._slow_work = ThreadPoolExecutor(2, "grammars")
        self._thread = EngineThread(self._engine, self._deliver, self._yield_turn, self._crash)

    def serve(self) -> None:
        self._channel.send(protocol.Ready(self._loaded.facts, self._costs))
        try:
            while True:
                self._obey(self._channel.receive())
        finally:
            self._thread.stop()

    def heartbeat(self) -> tuple[float, CostModel]:
        """How long the present step has run, and what steps cost."""
        return time.monotonic() - began if (began := self._thread.step_began) else 0, self._costs

    def outlook(self, candidates: list[Job]) -> protocol.Outlook:
        running, cached = self._thread.load.running, self._engine.cached
        admitted = {id_: cached(job, running.get(job)) for id_, job in self._jobs.items()}
        return protocol.Outlook(self._costs, [cached(job, None) for job in candidates], admitted)

    def expand(self, pixels: Any) -> str:
        return str(self._loaded.runner.expand(pixels))  # type: ignore[union-attr]  # only the fallback is asked

    def _obey(self, message: object) -> None:
        match message:
            case protocol.UseVocabulary(token_bytes, build_compiler):
                self._token_bytes, self._compiler = token_bytes, cache(build_compiler)
            case protocol.Submit(id_, job):
                self._jobs[id_], self._ids[job] = job, id_
                if job.guidance and job.guidance.grammar:
                    self._slow_work.submit(self._submit, job)
                else:
                    self._submit(job)
            case protocol.Cancel(id_, None):
                del self._ids[job := self._jobs.pop(id_)]
                self._thread.call(lambda: self._engine.cancel(job))
            case protocol.Cancel(id_, choice):
                job = self._jobs[id_]
                self._thread.call(lambda: self._engine.cancel(job, choice))
            case protocol.Pause(id_, paused):
                job = self._jobs[id_]
                self._thread.call(lambda: self._engine.set_paused(job, paused))
            case protocol.GrantTurn(seconds):
                self._thread.grant_turn(seconds)
            case protocol.Call(method="expand"):  # it waits for the step to end
                self._slow_work.submit(self._answer, message)
            case protocol.Call():
                self._answer(message)

    def _submit(self, job: Job) -> None:
        guide = None
        try:
            if (guidance := job.guidance) and job in self._ids:
                matcher = self._compiler().matcher(guidance.grammar, guidance.reusable) if guidance.grammar else None
                unique = UniqueItems.noted_in(guidance.grammar, self._token_bytes)
                guide = Guide(matcher, guidance.thought, self._token_bytes, job.end_tokens, unique)
        except Exception as error:
            self._deliver([(job, Failed(error))], self._thread.load)
        else:  # it may have been cancelled while its grammar compiled
            self._thread.call(lambda: self._engine.submit(job, guide) if job in self._ids else None)

    def _answer(self, call: protocol.Call) -> None:
        try:
            value = getattr(self, call.method)(*call.arguments)
        except Exception as error:
            value = sendable(error)
        self._channel.send(protocol.Answer(call.id, value))

    def _deliver(self, updates: Updates, load: Load) -> None:
        outgoing = []
        for job, update in updates:
            with suppress(KeyError):  # it has been cancelled
                failed = isinstance(update, Failed) and Failed(sendable(update.cause, job.request_id))
                outgoing.append((self._ids[job], failed or update))
        running = [self._ids.get(job, 0) for job in load.running]
        self._channel.send(protocol.Step(outgoing, running, load.blocks_used, load.preemptions))

    def _yield_turn(self, has_work: bool) -> None:
        self._channel.send(protocol.YieldTurn(has_work))

    @staticmethod
    def _crash(error: Exception) -> None:
        log.critical("The engine has failed", exc_info=error)
        os._exit(1)


def _probe_costs(loaded: LoadedModel) -> CostModel:
    """Measures enough for the first request's forecast. It also spares that request each graph's slow first run."""
    costs = CostModel()
    if Capability.BATCHING in loaded.runner.capabilities:
        costs.probe(loaded.runner, loaded.runner.variants)
        began = time.monotonic()
        if isinstance(loaded.runner, PagedRunner) and (rows := encode_sample(loaded.runner)) is not None:
            costs.observe_picture(len(rows), time.monotonic() - began)
    return costs
