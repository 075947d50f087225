"""Loads a model in two child processes: one that fetches its files and ends, and the worker that stays."""

import asyncio
import gc
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import psutil

from vinotap_service import resources
from vinotap_service.config.schema import ModelSettings, Settings
from vinotap_service.errors import StartupError, shutting_down
from vinotap_service.media.addresses import AddressPolicy
from vinotap_service.media.fetching import Fetcher
from vinotap_service.models.families import new_tiler
from vinotap_service.models.runtime import memory
from vinotap_service.models.store.files import ModelFiles
from vinotap_service.models.tasks import Task
from vinotap_service.processes.channel import Child
from vinotap_service.processes.children import frozen_after
from vinotap_service.processes.helpers import Helpers, Remote
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.model import ModelParts, ServedModel, TaskModel
from vinotap_service.tasks.processor import Processor
from vinotap_service.tasks.transcribe.model import SpeechModel
from vinotap_service.worker import protocol
from vinotap_service.worker.client import EngineClient
from vinotap_service.worker.turns import Turns

log = logging.getLogger(__name__)

Report = Callable[[str], None]

_IDLE_SECONDS = 120  # without any CPU time, after which a load counts as hung


class Loader:
    """Holds what all models share: the helpers, the fetcher of images, and the turns on each device."""

    def __init__(self, settings: Settings, helpers: Helpers) -> None:
        self.devices: list[str] = []  # known once a worker has looked
        self._limits = settings.limits
        self.helpers = helpers
        self.fetcher = Fetcher(AddressPolicy(settings.security.allow_image_host), settings.limits)
        self._turns: dict[str, Turns] = defaultdict(Turns)

    async def fetch(self, settings: ModelSettings, report: Report) -> ModelFiles:
        files: ModelFiles = await self._ask_loader("main", settings, report)
        return files

    async def identify(self, settings: ModelSettings) -> Task:
        task: Task = await self._ask_loader("identify", settings.options, log.debug)
        return task

    @asynccontextmanager
    async def open(
        self, settings: ModelSettings, files: ModelFiles, metrics: Metrics, report: Report
    ) -> AsyncIterator[TaskModel]:
        """A job can be left when the context ends only if the service is shutting down."""
        child, engine, model = await self.start_child("worker", "vinotap_service.worker.main:main"), None, None
        # An image helper takes seconds to import what its tiler needs, which it can do while the worker loads.
        tiler = Remote(self.helpers.images, partial(new_tiler, files.folder))
        sees = files.task is Task.GENERATE and "vision_config" in files.folder.config
        importing = asyncio.gather(*[tiler.call(bool)] if sees else [], return_exceptions=True)
        try:
            load = protocol.Load(settings, files.task, files.folder, files.variants, files.adapters)
            ready = await self._ask(child, load, report)
            facts, self.devices = ready.facts, ready.facts.devices
            turns, preempted = self._turns[facts.device], metrics.preemptions.labels(settings.name).inc
            engine = EngineClient(settings.name, child, ready, turns, self._limits.stall_timeout, preempted)
            parts = ModelParts(settings, self._limits, files, facts, self.helpers, engine, metrics)
            model = await asyncio.to_thread(self._new_model, parts)
            if isinstance(model, ServedModel):
                processor = model.processor
                child.send(protocol.UseVocabulary(processor.vocabulary.token_bytes, processor.grammars.build))
            await importing  # any error comes again below
            await model.warm_up()
            about = facts.weights, facts.device, facts.kernels, facts.context_length
            log.info("Loaded %s (%s on %s, %s kernels, a context of %d tokens)", settings.name, *about)
            model.loaded_at = time.monotonic()
            yield model
        finally:
            importing.cancel()
            tiler.close()
            if model:
                model.close()
            await (engine.close(shutting_down()) if engine else child.kill())
            asyncio.get_running_loop().call_soon(_release_memory)  # once its last holder has let go

    def _new_model(self, parts: ModelParts) -> TaskModel:
        match parts.files.task:
            case Task.EMBED | Task.RERANK:
                return EncoderModel(parts)
            case Task.TRANSCRIBE:
                return SpeechModel(parts)
            case _:
                expand = partial(parts.engine.call, "expand")
                processor = Processor(parts.files, parts.facts, parts.settings, parts.limits, parts.helpers, expand)
                return ServedModel(parts, processor, self.fetcher)

    async def _ask_loader(self, function: str, question: object, report: Report) -> Any:
        child = await self.start_child("loader", f"vinotap_service.host.fetching:{function}")
        try:
            return await self._ask(child, question, report)
        finally:
            await child.kill()

    async def start_child(self, role: str, function: str) -> Child:
        return await Child.start(role, function)

    async def _ask(self, child: Child, question: object, report: Report) -> Any:
        child.send(question)
        answer, stopped, idle, used = asyncio.ensure_future(_answer_of(child, report)), 0, 0, 0.0
        try:
            # Loading can hold the GIL for minutes, so silence proves nothing. Using no CPU does.
            while not (await asyncio.wait([answer], timeout=1))[0]:
                before, used = used, resources.cpu_seconds(child.pid)
                stopped, idle = (stopped + 1) * _is_stopped(child.pid), (idle + 1) * (used == before)
                if stopped > frozen_after(self._limits.stall_timeout) or idle > _IDLE_SECONDS:
                    raise StartupError("Its loading hangs.")
            return answer.result()
        finally:
            answer.cancel()


async def _answer_of(child: Child, report: Report) -> Any:
    try:
        while isinstance(message := await child.receive(), str):
            log.info("%s", message)
            report(message)
    except EOFError as error:
        raise StartupError(f"While the model was loading, {error}; check the free memory.") from None
    if isinstance(message, Exception):
        raise message
    return message


def _is_stopped(pid: int) -> bool:
    return psutil.pid_exists(pid) and psutil.Process(pid).status() == psutil.STATUS_STOPPED


def _release_memory() -> None:
    gc.collect()
    memory.give_back()
