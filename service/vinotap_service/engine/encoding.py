"""The engine of embedding models and cross-encoders: batches texts across requests, by length."""

import time
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from vinotap_service.engine.job import BaseJob, Failed, Finished, Output, Progress, Started
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.stepper import Load, Updates
from vinotap_service.engine.tenant_turns import TenantTurns
from vinotap_service.errors import Reason, RequestError

_STEP_SECONDS, _MOST_TOKENS = 0.05, 8192  # a quick model's batches grow to this time, or to this size
_LEAST_FILL = 0.75  # where texts are padded, of the longest one's length


@dataclass(frozen=True, slots=True)
class Text:
    """One input, or a query with one document, with its control tokens."""

    tokens: NDArray[np.int32]
    second_segment: int = 0  # where the tokens of type 1 begin; 0 if there are none
    prompt_length: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True, eq=False)
class EncodeJob(BaseJob):
    """Each of its Outputs is a list of indexes into `texts`, and an array with a row for each."""

    texts: list[Text]


class EncoderRunner(Protocol):
    @property
    def pads(self) -> bool:
        """Whether each text of a batch costs as much as the longest."""

    @property
    def most_texts(self) -> int: ...

    @property
    def chunk_tokens(self) -> int | None:
        """If set, no batch has more tokens. A longer text runs alone, with a pause after each chunk."""

    def run(self, texts: list[Text]) -> Generator[None, None, Floats]:
        """Returns a row for each text. During a pause it can run other batches, but no other long text."""


@dataclass(slots=True, eq=False)
class _Queue:
    job: EncodeJob
    waiting: list[int]  # the indexes of its texts, the longest last
    unfinished: int
    served_at: float
    started: bool = False
    paused: bool = False

    @property
    def next_length(self) -> int:
        return len(self.job.texts[self.waiting[-1]])


@dataclass(slots=True)
class _Batch:
    items: list[tuple[_Queue, int]]
    running: Generator[None, None, Floats]


class EncodingEngine:
    """Implements Stepper. Tenants, and their requests, take turns to lead a batch, so a query waits for no bulk job."""

    def __init__(self, runner: EncoderRunner, step_tokens: int) -> None:
        self._runner = runner
        self._least_tokens = self._tokens = step_tokens
        self._queues: dict[EncodeJob, _Queue] = {}
        self._long: _Batch | None = None  # a long text, between two of its chunks
        self._stepped_at = 0.0
        self._turns = TenantTurns()

    @property
    def idle(self) -> bool:
        return all(one.paused for one in self._queues.values())

    def load(self) -> Load:
        return Load({job: 0 for job, one in self._queues.items() if one.started})

    def submit(self, job: EncodeJob) -> None:
        order = sorted(range(len(job.texts)), key=lambda index: len(job.texts[index]))
        served_at = time.monotonic() if self.idle else self._stepped_at  # it arrived during that step
        self._queues[job] = _Queue(job, order, len(order), served_at)

    def cancel(self, job: EncodeJob) -> None:
        self._queues.pop(job, None)
        if self._long and self._long.items[0][0].job is job:
            self._long = None

    def set_paused(self, job: EncodeJob, paused: bool) -> None:
        if job in self._queues:
            self._queues[job].paused = paused

    def step(self) -> Updates:
        self._stepped_at, batch = time.monotonic(), self._plan()
        queues = list(dict.fromkeys(queue for queue, _ in batch.items))
        updates: Updates = [(one.job, Started(0, self._stepped_at)) for one in queues if not one.started]
        updates += self._run(batch)
        for queue in queues:
            queue.started, queue.served_at = True, time.monotonic()
        if (tokens := sum(len(queue.job.texts[index]) for queue, index in batch.items)) >= self._tokens // 2:
            fitting = int(tokens * _STEP_SECONDS / max(time.monotonic() - self._stepped_at, 1e-6))
            self._tokens = self._runner.chunk_tokens or max(self._least_tokens, min(fitting, _MOST_TOKENS))
        return updates

    def _plan(self) -> _Batch:
        reading = self._long.items[0][0] if self._long else None
        able = [one for one in self._queues.values() if one is not reading and one.waiting and not one.paused]
        able = [one for one in able if not (reading and self._is_long(one))]
        leader = min([*able, *filter(None, [reading])], key=lambda one: (self._turns.place(one.job), one.served_at))
        self._turns.take(leader.job, self._queues)
        if self._long and leader is reading:
            return self._long
        is_long, longest = self._is_long(leader), leader.next_length
        items, left = [(leader, leader.waiting.pop())], self._tokens - longest
        # A small request takes no bulk work along, which would delay it.
        others = [] if is_long else [one for one in able if one.job.priority >= leader.job.priority]
        for queue in sorted(others, key=lambda one: (-one.job.priority, one.served_at)):
            while queue.waiting and len(items) < self._runner.most_texts:
                length, pads = queue.next_length, self._runner.pads
                if (cost := longest if pads else length) > left or (pads and not _LEAST_FILL <= length / longest <= 1):
                    break
                items.append((queue, queue.waiting.pop()))
                left -= cost
        return self._begin(items)

    def _is_long(self, queue: _Queue) -> bool:
        return queue.next_length > (self._runner.chunk_tokens or queue.next_length)

    def _begin(self, items: list[tuple[_Queue, int]]) -> _Batch:
        return _Batch(items, self._runner.run([queue.job.texts[index] for queue, index in items]))

    def _run(self, batch: _Batch) -> Updates:
        places = defaultdict[_Queue, list[int]](list)  # in the batch
        for place, (queue, _) in enumerate(batch.items):
            places[queue].append(place)
        if batch is self._long:
            self._long = None
        try:
            next(batch.running)
        except StopIteration as end:
            rows = end.value
        except Exception as error:
            if len(places) == 1:
                return self._fail(queue, error)
            # Each request runs again alone, so that only the one at fault fails.
            alone = [self._begin([batch.items[place] for place in own]) for own in places.values()]
            return [update for one in alone for update in self._run(one)]
        else:
            self._long = batch
            return [(queue.job, Progress())]
        results = ((queue, [batch.items[place][1] for place in own], rows[own]) for queue, own in places.items())
        return [update for result in results for update in self._deliver(*result)]

    def _deliver(self, queue: _Queue, indexes: list[int], rows: Floats) -> Updates:
        if not np.isfinite(rows).all():
            return self._fail(queue, RequestError(Reason.INTERNAL, "The model's result is not finite."))
        queue.unfinished -= len(indexes)
        if queue.unfinished:
            return [(queue.job, Output((indexes, rows)))]
        del self._queues[queue.job]
        return [(queue.job, Output((indexes, rows))), (queue.job, Finished())]

    def _fail(self, queue: _Queue, error: Exception) -> Updates:
        self.cancel(queue.job)
        return [(queue.job, Failed(error))]
