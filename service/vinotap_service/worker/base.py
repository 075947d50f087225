"""Serves the service's messages with an engine of any task."""

import logging
import os
import time
from contextlib import suppress
from typing import Any

from vinotap_service.budgets.costs import CostModel
from vinotap_service.engine.job import Failed
from vinotap_service.engine.stepper import Load, Stepper, Updates
from vinotap_service.engine.thread import EngineThread
from vinotap_service.models.capabilities import ModelFacts
from vinotap_service.processes.channel import Channel, sendable
from vinotap_service.worker import protocol

log = logging.getLogger(__name__)


class Worker:
    """Messages are read on the caller's thread, and steps run on the engine's."""

    def __init__(self, channel: Channel, engine: Stepper, facts: ModelFacts, costs: CostModel | None = None) -> None:
        self._channel = channel
        self._engine = engine
        self._facts = facts
        self._costs = costs or CostModel()
        self._jobs: dict[int, Any] = {}
        self._ids: dict[Any, int] = {}
        self._thread = EngineThread(engine, self._deliver, self._yield_turn, self._crash)

    def serve(self) -> None:
        self._channel.send(protocol.Ready(self._facts, self._costs))
        try:
            while True:
                self._obey(self._channel.receive())
        finally:
            self._thread.stop()

    def heartbeat(self) -> tuple[float, CostModel]:
        """How long the present step has run, and what steps cost."""
        return time.monotonic() - began if (began := self._thread.step_began) else 0, self._costs

    def _obey(self, message: object) -> None:
        match message:
            case protocol.Submit(id_, job):
                self._jobs[id_], self._ids[job] = job, id_
                self._submit(job)
            case protocol.Cancel(id_, None):
                del self._ids[job := self._jobs.pop(id_)]
                self._thread.call(lambda: self._engine.cancel(job))
            case protocol.Pause(id_, paused):
                job = self._jobs[id_]
                self._thread.call(lambda: self._engine.set_paused(job, paused))
            case protocol.GrantTurn(seconds):
                self._thread.grant_turn(seconds)
            case protocol.Call():
                self._answer(message)

    def _submit(self, job: Any) -> None:
        self._thread.call(lambda: self._engine.submit(job))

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
