"""Follows one request's jobs through the engine, and turns their updates into events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

from vinotap_service.chat.reply.choice import ChoiceWriter
from vinotap_service.chat.reply.events import Accepted, Echo, Event, PromptScores, Text, join_texts
from vinotap_service.engine.job import Failed, Finished, Job, Progress, PromptDone, Started, Token, Update
from vinotap_service.errors import Reason, RequestError, making_progress
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import ServedModel
from vinotap_service.worker.client import Inbox

_TOKENS_AT_ONCE = 256
_SCORED_TOKENS = 16_384  # of the prompts in the engine; their scores wait there, and then for the reader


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
        self._engine, self._vocabulary = model.engine, model.processor.vocabulary
        self._writers = [writer for output in outputs for writer in output.writers]
        self._unsent = deque(outputs)
        self._live: dict[Job, JobOutput] = {}
        self._inbox: Inbox = asyncio.Queue()
        self._early: deque[list[tuple[Job, Update]]] = deque()  # what came while the first token was waited for
        self._meter = meter
        self._limits = model.limits

    async def events(self, accepted: Accepted | None = None) -> AsyncGenerator[Event, None]:
        """Ends with Done, or raises. Closing it stops the work."""
        try:
            self._meter.queued()
            self._submit()
            if self._due:  # the status is not sent until it is known that the reply has a token
                await self._wait_for_first_token()
            if accepted:
                yield accepted
            while self._live and (arrived := await self._receive()):
                for event in self._events_of(arrived):
                    yield event
                    if isinstance(event, PromptScores | Echo) or (isinstance(event, Text) and event.logprobs):
                        await asyncio.sleep(0)  # these take long to write, so let others run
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
            self._count_prompts([self._inbox.get_nowait() for _ in range(self._inbox.qsize())])

    async def _wait_for_first_token(self) -> None:
        early = []
        while arrived := await self._receive():
            if isinstance(last := arrived[-1][1], Failed):
                raise last.cause
            early += [] if isinstance(last, Progress) and len(arrived) == 1 else [arrived]
            if isinstance(arrived[0][1], Token | Finished):
                self._early.extend(early)
                return
        raise RequestError(Reason.OVERLOADED, "The deadline passed before the first token.", "deadline_ms")

    async def _receive(self) -> list[tuple[Job, Update]]:
        """Tokens that are there, and at most one other update. Nothing once the reply is due."""
        if self._early:
            return self._early.popleft()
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
        while not self._inbox.empty() and isinstance(arrived[-1][1], Token) and len(arrived) < _TOKENS_AT_ONCE:
            arrived.append(self._inbox.get_nowait())
        self._count_prompts(arrived)
        return arrived

    def _count_prompts(self, arrived: list[tuple[Job, Update]]) -> None:
        """On arrival, so that a tenant pays for a prompt even if its reply never begins."""
        for job, update in arrived:
            if isinstance(update, Started):
                self._meter.started(update, len(job.prompt.tokens))

    def _submit(self) -> None:
        while self._unsent and self._has_room_for(self._unsent[0].job):
            output = self._unsent.popleft()
            self._live[output.job] = output
            self._engine.submit(output.job, self._inbox)

    def _has_room_for(self, job: Job) -> bool:
        """A long list of prompts holds no more places in the engine than one prompt with the highest n could."""
        scored = sum(len(one.prompt.tokens) for one in (job, *self._live) if one.score_prompt)
        fits = (len(self._live) + 1) * job.choices <= self._limits.max_n and scored <= _SCORED_TOKENS
        return fits or not self._live

    def _events_of(self, arrived: list[tuple[Job, Update]]) -> Iterator[Event]:
        yield from join_texts([event for item in arrived for event in self._apply(*item)])
        job, last = arrived[-1]
        if isinstance(last, PromptDone) and (output := self._live.get(job)) and output.echo:
            if job.score_prompt:
                yield from output.writers[0].prompt_scores(job.prompt.tokens, output.text, last.scores)
            text = self._vocabulary.decode(job.prompt.tokens) if output.text is None else output.text
            yield from (writer.echo(text) for writer in output.writers)

    def _apply(self, job: Job, update: Update) -> list[Event]:
        if (output := self._live.get(job)) is None:
            return []
        # The engine may be a step past a stop string, and what it made since is dropped.
        if isinstance(update, Token | Finished) and not output.writers[update.choice].ended:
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
