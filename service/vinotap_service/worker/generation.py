"""The worker of a model that generates text."""

import time
from functools import cache
from typing import Any

from vinotap_service.budgets.costs import CostModel
from vinotap_service.config.schema import Serving
from vinotap_service.engine.core import Engine
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Failed, Job
from vinotap_service.engine.runner import Draft
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.engine.unique_items import UniqueItems
from vinotap_service.models.capabilities import Capability
from vinotap_service.models.loading import LoadedModel
from vinotap_service.models.runtime.devices import encode_sample
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.processes.channel import Channel
from vinotap_service.resources import MIB
from vinotap_service.worker import protocol
from vinotap_service.worker.base import Worker
from vinotap_service.worker.grammars import GrammarThreads


def new_engine(
    loaded: LoadedModel, serving: Serving, costs: CostModel | None = None, draft: Draft | None = None
) -> Engine:
    config = SchedulerConfig(
        serving.step_tokens,
        serving.max_sequences,
        speculation=serving.speculation,
        equal_tokens_from=serving.equal_tokens_from,
    )
    tile_cache_bytes = serving.image_cache_mb * MIB // 2
    return Engine(loaded.runner, loaded.runner.scheduler_config(config), tile_cache_bytes, costs, draft)


class GenerationWorker(Worker):
    """Grammars compile on threads of their own."""

    _engine: Engine

    def __init__(self, channel: Channel, loaded: LoadedModel, draft: Draft | None, serving: Serving) -> None:
        costs = _probe_costs(loaded)
        super().__init__(channel, new_engine(loaded, serving, costs, draft), loaded.facts, costs)
        self._loaded = loaded
        self._slow_work = GrammarThreads()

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
            case protocol.Cancel(id_, int(choice)):
                job = self._jobs[id_]
                self._thread.call(lambda: self._engine.cancel(job, choice))
            case protocol.Call(method="expand"):  # it waits for the step to end
                self._slow_work.quick.submit("", lambda: self._answer(message))
            case _:
                super()._obey(message)

    def _submit(self, job: Job) -> None:
        if job.guidance and job.guidance.grammar:
            self._slow_work.lookups.submit(job.tenant, lambda: self._guide_and_submit(job))
        else:
            self._guide_and_submit(job)

    def _guide_and_submit(self, job: Job, may_compile: bool = False) -> None:
        guide = None
        try:
            if (guidance := job.guidance) and job in self._ids:
                grammar, matcher = guidance.grammar, None
                if may_compile:
                    matcher = self._compiler().matcher(grammar, guidance.reusable)
                elif grammar and not (matcher := self._compiler().cached(grammar)):
                    self._slow_work.compile(job.tenant, grammar, lambda: self._guide_and_submit(job, may_compile=True))
                    return
                unique = UniqueItems.noted_in(grammar, self._token_bytes)
                guide = Guide(matcher, guidance.thought, self._token_bytes, job.end_tokens, unique)
        except Exception as error:
            self._deliver([(job, Failed(error))], self._thread.load)
        else:  # it may have been cancelled while its grammar compiled
            self._thread.call(lambda: self._engine.submit(job, guide) if job in self._ids else None)


def _probe_costs(loaded: LoadedModel) -> CostModel:
    """Measures enough for the first request's forecast. It also spares that request each graph's slow first run."""
    costs = CostModel()
    if Capability.BATCHING in loaded.runner.capabilities:
        costs.probe(loaded.runner, loaded.runner.variants)
        began = time.monotonic()
        if isinstance(loaded.runner, PagedRunner) and (rows := encode_sample(loaded.runner)) is not None:
            costs.observe_picture(len(rows), time.monotonic() - began)
    return costs
