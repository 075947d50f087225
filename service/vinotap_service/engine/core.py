"""One step of the engine: plan, run, sample, commit."""

import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial

from vinotap_service.engine.cache.coordinator import SequenceCache
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.decoding import STRATEGIES
from vinotap_service.engine.decoding.plain import Pick
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Failed, Finished, Job, Progress, PromptDone, Started, Token
from vinotap_service.engine.logprobs import Floats, score
from vinotap_service.engine.pacing import Costs
from vinotap_service.engine.runner import Chunk, Draft, Runner
from vinotap_service.engine.scheduler import Scheduled, Scheduler, SchedulerConfig
from vinotap_service.engine.sequence import Sequence
from vinotap_service.engine.stepper import Load, Updates
from vinotap_service.engine.tiles import TileCache

log = logging.getLogger(__name__)

Batch = list[tuple[Scheduled, list[Chunk]]]
Samples = Iterator[tuple[Sequence, Iterable[Pick]]]


class Engine:
    """Only `cached` is thread-safe. Without `costs`, steps are limited by tokens but not by time."""

    def __init__(
        self,
        runner: Runner,
        config: SchedulerConfig,
        tile_cache_bytes: int,
        costs: Costs | None = None,
        draft: Draft | None = None,
    ) -> None:
        self._runner = runner
        self._costs = costs
        self._pools = [BlockPool(spec.block_count) for spec in runner.cache_groups]
        self._tiles = TileCache(runner.encode, tile_cache_bytes, costs)
        self._scheduler = Scheduler(config, self._tiles.holds, costs)
        self._strategies = [strategy(runner, config, draft) for strategy in STRATEGIES]
        self._updates: Updates = []
        self._failed: set[Job] = set()  # during this step
        self._ran_at = 0.0

    @property
    def idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    def load(self) -> Load:
        running = {sequence.job: sequence.cache.computed for sequence in self._scheduler.running}
        total = self._pools[0].total
        used = max(-(-pool.used * total // pool.total) for pool in self._pools)  # the fullest group sets the limit
        return Load(running, used, total, self._scheduler.preemptions)

    def cached(self, job: Job, computed: int | None) -> tuple[int, int]:
        """Estimates how many of the prompt's tokens are cached, and how many image tokens still need encoding."""
        tokens = job.prompt.tokens
        if computed is None:
            limit = 0 if job.score_prompt else len(tokens) - 1
            computed = SequenceCache(self._runner, self._pools, job, tokens).longest_hit(limit)
        tiles = {tile.key: tile for _, tile in job.prompt.tiles_in(computed, len(tokens))}.values()
        return computed, sum(tile.length for tile in tiles if not self._tiles.holds(job.cache_scope, tile))

    def submit(self, job: Job, guide: Guide | None = None) -> None:
        """`guide` is the job's guidance, compiled."""
        self._scheduler.add(self._new_sequence(job, guide))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        """Drops a job, or one of its choices. Nothing more is reported of it."""
        for sequence in self._sequences_of(job):
            if choice in (None, sequence.choice):
                self._scheduler.remove(sequence)

    def set_paused(self, job: Job, paused: bool) -> None:
        for sequence in self._sequences_of(job):
            self._scheduler.set_paused(sequence, paused)

    def step(self) -> Updates:
        self._updates, self._failed, planned_at = [], set(), time.monotonic()
        batch, only_decodes = self._plan()
        began = time.monotonic()
        for scheduled, logits in self._run(batch):
            try:
                self._commit(scheduled, self._sample(scheduled, logits))
            except Exception as error:
                self._fail(scheduled.sequence.job, error)
            scheduled.sequence.cache.end_step()
        seconds, chunks = time.monotonic() - began, [chunk for _, own in batch for chunk in own]
        for strategy in self._strategies if only_decodes else ():
            strategy.observe([scheduled for scheduled, _ in batch], seconds)
        self._scheduler.charge([scheduled for scheduled, _ in batch], time.monotonic() - planned_at)
        if self._costs and chunks:
            self._costs.observe_step(chunks[0].variant, [(one.start, len(one.tokens)) for one in chunks], seconds)
        return self._updates

    def _new_sequence(self, job: Job, guide: Guide | None, choice: int = 0) -> Sequence:
        sequence = Sequence(job, self._runner, self._pools, guide, choice)
        sequence.strategy = next(strategy for strategy in self._strategies if strategy.claim(sequence))
        return sequence

    def _sequences_of(self, job: Job) -> list[Sequence]:
        scheduler = self._scheduler
        return [one for one in scheduler.running + scheduler.waiting + scheduler.paused if one.job is job]

    def _plan(self) -> tuple[Batch, bool]:
        """Also tells whether the step only decodes."""
        planned, batch = self._scheduler.plan(), []
        only_decodes = all(one.sequence.generated and one.sequence.uncomputed == 1 for one in planned)
        spare = self._scheduler.spare_tokens(planned) if only_decodes else 0
        for strategy in self._strategies:
            for scheduled, draft in strategy.propose(planned, spare) if spare > 0 else ():
                scheduled.add_draft(draft)
                spare -= len(scheduled.draft)
        for scheduled in planned:
            try:
                batch.append((scheduled, self._chunks(scheduled)))
            except Exception as error:
                self._fail(scheduled.sequence.job, error)
        return batch, only_decodes

    def _chunks(self, scheduled: Scheduled) -> list[Chunk]:
        sequence, job, start, end = scheduled.sequence, scheduled.sequence.job, scheduled.start, scheduled.end
        chunk = partial(Chunk, variant=job.variant, tiles=job.prompt.tiles, long_context=sequence.cache.long_context)
        if scheduled.branches:
            pairs = zip(scheduled.branches, sequence.cache.branch(len(scheduled.branches)), strict=False)
            return [chunk([token], start, tables, 1) for token, tables in pairs]
        if not sequence.started:
            sequence.started = True
            self._updates.append((job, Started(cached_tokens=start, at=time.monotonic())))
            log.debug("The engine begins at token %d", start, extra={"request_id": job.request_id})
        embeddings = []
        for at, tile in job.prompt.tiles_in(start, end):
            rows = self._tiles.embeddings(job.cache_scope, tile)
            embeddings.append((max(at - start, 0), rows[max(start - at, 0) : end - at]))
        tokens, drafted = [*sequence.tokens[start:end], *scheduled.draft], len(scheduled.draft)
        tables = sequence.cache.for_chunk(end + drafted, drafted)
        return [chunk(tokens, start, tables, scheduled.logit_rows + drafted, embeddings, drafted)]

    def _run(self, batch: Batch) -> Iterator[tuple[Scheduled, Floats]]:
        """Yields each sequence's logits, which are valid only until the next are asked for."""
        if not (batch := [item for item in batch if item[0].sequence.job not in self._failed]):
            return
        try:
            logits = self._runner.run([chunk for _, chunks in batch for chunk in chunks])
        except Exception as error:
            for item in batch:
                if len(batch) == 1:
                    self._fail(item[0].sequence.job, error)
                elif self._runner.repeatable:
                    # Nothing was committed, so each can run again alone, and only the one at fault fails.
                    yield from self._run([item])
                else:
                    self._scheduler.isolate(item[0])
            return
        row, self._ran_at = 0, time.monotonic()
        for scheduled, chunks in batch:
            rows = logits[row : (row := row + sum(chunk.logit_rows for chunk in chunks))]
            scheduled.sequence.served_at = self._ran_at
            if scheduled.sequence.job not in self._failed:
                yield scheduled, rows

    def _sample(self, scheduled: Scheduled, logits: Floats) -> Samples:
        """A generator that `_commit` drives, so the scheduled tokens are committed by the time it runs."""
        first, job = scheduled.sequence, scheduled.sequence.job
        if not first.prefilled:
            # Every row but that of the prompt's last token predicts a token of the prompt.
            following = first.tokens[scheduled.end - scheduled.logit_rows + 1 : scheduled.end + 1]
            for row, token in zip(logits, following, strict=False):
                first.prompt_scores.append(score(row, token, job.top_logprobs or 0))
        if not first.uncomputed:
            for sequence in [first] if first.prefilled else self._fork(first):
                yield sequence, sequence.strategy.sample(sequence, scheduled, logits) if job.max_tokens else ()

    def _commit(self, scheduled: Scheduled, samples: Samples) -> None:
        """The only place where computed tokens enter the cache, and new tokens are appended and reported."""
        job, reported = scheduled.sequence.job, len(self._updates)
        scheduled.sequence.cache.commit(scheduled.end - scheduled.start)
        for sequence, picks in samples:
            for chosen, logits, computed_in, trace in picks:
                for token in sequence.append(chosen):
                    scored = None if job.top_logprobs is None else score(logits, token, job.top_logprobs, trace)
                    self._updates.append((job, Token(sequence.choice, token, scored, self._ran_at)))
                if computed_in is None or sequence.finish:
                    break
                sequence.cache.adopt(computed_in)
                sequence.cache.commit(1)
            if reason := sequence.finish:
                self._scheduler.remove(sequence)
                self._updates.append((job, Finished(sequence.choice, reason)))
        if len(self._updates) == reported:
            self._updates.append((job, Progress()))

    def _fork(self, first: Sequence) -> list[Sequence]:
        """Forks a computed prompt into the job's choices."""
        self._updates.append((first.job, PromptDone(first.prompt_scores)))
        choices = [
            first,
            *(self._new_sequence(first.job, first.guide, choice) for choice in range(1, first.job.choices)),
        ]
        for sequence in choices:
            sequence.prefilled = True
        for other in choices[1:]:
            self._scheduler.add_fork(first, other)
        return choices

    def _fail(self, job: Job, error: Exception) -> None:
        if job not in self._failed:
            self._failed.add(job)
            self.cancel(job)
            self._updates.append((job, Failed(error)))
