"""Follows one request's jobs through the engine, and turns their updates into events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from vinotap_service.chat.reply.choice import ChoiceWriter
from vinotap_service.chat.reply.events import Accepted, Event, join_texts
from vinotap_service.engine.job import Failed, Finished, Job, PromptDone, Started, Token, Update
from vinotap_service.limits import Limits
from vinotap_service.serving.bridge import EngineBridge, Inbox
from vinotap_service.serving.meter import Meter


@dataclass(frozen=True, slots=True)
class Strand:
    """One prompt of a request."""

    job: Job
    writers: list[ChoiceWriter]
    echo: bool
    text: str | None  # the prompt as the caller wrote it, if as text


class Exchange:
    def __init__(self, engine: EngineBridge, strands: list[Strand], meter: Meter, limits: Limits) -> None:
        self.cut_short = False
        self._due = strands[0].job.due
        self._engine = engine
        self._writers = [writer for strand in strands for writer in strand.writers]
        self._unsent = deque(strands)
        self._live: dict[Job, Strand] = {}
        self._inbox: Inbox = asyncio.Queue()
        self._meter = meter
        self._limits = limits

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
                self._engine.caught_up(job)
        if (left := self._due and self._due - time.monotonic()) is not None and left <= 0:
            return []
        try:
            async with asyncio.timeout(left), self._limits.progress():
                arrived = [await self._inbox.get()]
        except TimeoutError:
            return []
        while not self._inbox.empty() and isinstance(arrived[-1][1], Token):
            arrived.append(self._inbox.get_nowait())
        return arrived

    def _submit(self) -> None:
        # A long list of prompts holds no more places in the engine than one prompt with the highest n could.
        while self._unsent and (len(self._live) + 1) * self._unsent[0].job.choices <= self._limits.max_n:
            strand = self._unsent.popleft()
            self._live[strand.job] = strand
            self._engine.submit(strand.job, self._inbox)

    def _apply(self, job: Job, update: Update) -> list[Event]:
        if (strand := self._live.get(job)) is None:
            return []
        match update:
            case Started():
                self._meter.started(update, len(job.prompt.tokens))
            case PromptDone(scores) if strand.echo:
                echo = strand.writers[0].echo(job.prompt.tokens, strand.text, scores if job.score_prompt else None)
                return [echo, *(writer.repeat(echo) for writer in strand.writers[1:])]
            # The engine may be a step past a stop string, and what it made since is dropped.
            case Token(choice) | Finished(choice) if not strand.writers[choice].ended:
                return self._write(strand, update)
        return []

    def _write(self, strand: Strand, update: Token | Finished) -> list[Event]:
        job, writer = strand.job, strand.writers[update.choice]
        if isinstance(update, Finished):
            events = writer.finish(update.reason)
        else:
            self._meter.token(update, writer.index)
            events = [] if update.id in job.end_tokens else writer.push(update.id, update.score)
            if writer.ended:
                self._engine.end_choice(job, update.choice)
        if writer.ended and all(other.ended for other in strand.writers):
            self._engine.withdraw(job)
            del self._live[job]
            self._submit()
        return events
