"""Follows one request's jobs through the engine, and turns their updates into events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from vinotap_service.chat.reply.choice import ChoiceWriter
from vinotap_service.chat.reply.events import Accepted, Event, join_texts
from vinotap_service.engine.job import Failed, Finished, Job, PromptDone, Started, Token, Update
from vinotap_service.errors import making_progress
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import ServedModel
from vinotap_service.worker.client import Inbox


@dataclass(frozen=True, slots=True)
class JobOutput:
    """One prompt of a request, with a writer for each of its choices."""

    job: Job
    writers: list[ChoiceWriter]
    echo: bool
    text: str | None  # the prompt as the caller wrote it, if as text


class OutputProcessor:
    def __init__(self, model: ServedModel, outputs: list[JobOutput], meter: Meter) -> None:
        self.cut_short = False
        self._due = outputs[0].job.due
        self._engine = model.engine
        self._writers = [writer for output in outputs for writer in output.writers]
        self._unsent = deque(outputs)
        self._live: dict[Job, JobOutput] = {}
        self._inbox: Inbox = asyncio.Queue()
        self._meter = meter
        self._limits = model.limits

    async def events(self, accepted: Accepted | None = None) -> AsyncGenerator[Event, None]:
        """Ends with Done, or raises. Closing it stops the work."""
        try:
            self._meter.queued()
            self._submit()
            if accepted:
                yield accepted
            while self._live and (arrived := await self._receive()):
                for event in join_texts([event for item in arrived for event in self._apply(*item)]):
                    yield event
                if isinstance(last := arrived[-1][1], Failed) and arrived[-1][0] in self._live:
                    raise last.cause
            for writer in [writer for writer in self._writers if not writer.ended]:
                self.cut_short = True
                for event in writer.finish("length"):
                    yield event
            yield self._meter.done(sum(writer.reasoning_tokens for writer in self._writers))
        finally:
            for job in self._live:
                self._engine.withdraw(job)

    async def _receive(self) -> list[tuple[Job, Update]]:
        """All the tokens that are there, and at most one other update. Nothing once the reply is due."""
        if self._inbox.empty():
            for job in self._live:
                self._engine.resume(job)
        if (left := self._due and self._due - time.monotonic()) is not None and left <= 0:
            return []
        try:
            async with asyncio.timeout(left), making_progress(self._limits.progress_timeout):
                arrived = [await self._inbox.get()]
        except TimeoutError:
            return []
        while not self._inbox.empty() and isinstance(arrived[-1][1], Token):
            arrived.append(self._inbox.get_nowait())
        return arrived

    def _submit(self) -> None:
        # A long list of prompts holds no more places in the engine than one prompt with the highest n could.
        while self._unsent and (len(self._live) + 1) * self._unsent[0].job.choices <= self._limits.max_n:
            output = self._unsent.popleft()
            self._live[output.job] = output
            self._engine.submit(output.job, self._inbox)

    def _apply(self, job: Job, update: Update) -> list[Event]:
        if (output := self._live.get(job)) is None:
            return []
        match update:
            case Started():
                self._meter.started(update, len(job.prompt.tokens))
            case PromptDone(scores) if output.echo:
                echo = output.writers[0].echo(job.prompt.tokens, output.text, scores if job.score_prompt else None)
                return [echo, *(writer.repeat(echo) for writer in output.writers[1:])]
            # The engine may be a step past a stop string, and what it made since is dropped.
            case Token(choice) | Finished(choice) if not output.writers[choice].ended:
                return self._write(output, update)
        return []

    def _write(self, output: JobOutput, update: Token | Finished) -> list[Event]:
        job, writer = output.job, output.writers[update.choice]
        if isinstance(update, Finished):
            events = writer.finish(update.reason)
        else:
            self._meter.token(update, writer.index)
            events = [] if update.id in job.end_tokens else writer.push(update.id, update.score)
            if writer.ended:
                self._engine.end_choice(job, update.choice)
        if writer.ended and all(other.ended for other in output.writers):
            self._engine.withdraw(job)
            del self._live[job]
            self._submit()
        return events
