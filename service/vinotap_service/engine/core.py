"""One step of the engine: plan, run, sample, commit."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from vinotap_service.engine.cache.coordinator import SequenceCache
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.decoding.lookahead import Crossroads
from vinotap_service.engine.job import Failed, Finished, Job, Progress, PromptDone, Started, Token, Update
from vinotap_service.engine.logprobs import Floats, Lookahead, score
from vinotap_service.engine.pacing import Costs
from vinotap_service.engine.runner import Chunk, Runner
from vinotap_service.engine.scheduler import Scheduler, SchedulerConfig, Slice, only_decodes
from vinotap_service.engine.sequence import Sequence
from vinotap_service.engine.speculation import Drafter
from vinotap_service.engine.tiles import TileCache

log = logging.getLogger(__name__)

Updates = list[tuple[Job, Update]]


@dataclass(frozen=True, slots=True)
class Load:
    running: Mapping[Job, int]  # each with the tokens that are computed
    blocks_used: int
    blocks_total: int
    preemptions: int


class Engine:
    """Not thread-safe, but for `cached`: EngineThread owns it. Without `costs`, no step is limited by its time."""

    def __init__(
        self, runner: Runner, config: SchedulerConfig, tile_cache_bytes: int, costs: Costs | None = None
    ) -> None:
        self._runner = runner
        self._costs = costs
        self._pools = [BlockPool(spec.block_count) for spec in runner.cache_groups]
        self._tiles = TileCache(runner.encode, tile_cache_bytes, costs)
        self._scheduler = Scheduler(config, self._tiles.holds, costs)
        self._drafter = Drafter()
        self._updates: Updates = []
        self._failed: set[Job] = set()  # during this step
        self._ran_at = 0.0

    @property
    def idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    def load(self) -> Load:
        running = {sequence.job: sequence.cache.computed for sequence in self._scheduler.running}
        return Load(running, self._pools[0].used, self._pools[0].total, self._scheduler.preemptions)

    def cached(self, job: Job, computed: int | None) -> tuple[int, int]:
        """A hint: the prompt's tokens that need no computing, and the tokens of its tiles that need encoding."""
        tokens = job.prompt.tokens
        if computed is None:
            limit = 0 if job.score_prompt else len(tokens) - 1
            computed = SequenceCache(self._runner, self._pools, job, tokens).longest_hit(limit)
        tiles = {tile.key: tile for _, tile in job.prompt.tiles_in(computed, len(tokens))}.values()
        return computed, sum(tile.length for tile in tiles if not self._tiles.holds(job.cache_scope, tile))

    def submit(self, job: Job) -> None:
        self._scheduler.add(Sequence(job, self._runner, self._pools))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        """Drops a job, or one of its choices. Nothing more is reported of it."""
        for sequence in self._sequences_of(job):
            if choice in (None, sequence.choice):
                self._scheduler.remove(sequence)

    def set_paused(self, job: Job, paused: bool) -> None:
        for sequence in self._sequences_of(job):
            self._scheduler.set_paused(sequence, paused)

    def step(self) -> Updates:
        self._updates, self._failed = [], set()
        slices = self._scheduler.add_drafts(self._scheduler.plan(), self._drafter)
        decodes, batch = only_decodes(slices), []
        for piece in slices:
            with self._isolated(piece.sequence.job):
                batch.append((piece, self._branches(piece) if piece.branches else [self._chunk(piece)]))
        began = time.monotonic()
        self._run(batch)
        seconds, chunks = time.monotonic() - began, [chunk for _, own in batch for chunk in own]
        if decodes:
            self._drafter.observe(len(slices), sum(len(piece.draft) for piece in slices), seconds)
        if self._costs and chunks:
            self._costs.observe_step(chunks[0].variant, [(chunk.start, len(chunk.tokens)) for chunk in chunks], seconds)
        return self._updates

    def _sequences_of(self, job: Job) -> list[Sequence]:
        scheduler = self._scheduler
        return [one for one in scheduler.running + scheduler.waiting + scheduler.paused if one.job is job]

    def _chunk(self, piece: Slice) -> Chunk:
        sequence, job, start, end = piece.sequence, piece.sequence.job, piece.start, piece.end
        if not sequence.started:
            sequence.started = True
            self._updates.append((job, Started(cached_tokens=start, at=time.monotonic())))
            log.debug("The engine begins at token %d", start, extra={"request_id": job.request_id})
        embeddings = []
        for at, tile in job.prompt.tiles_in(start, end):
            rows = self._tiles.embeddings(job.cache_scope, tile)
            embeddings.append((max(at - start, 0), rows[max(start - at, 0) : end - at]))
        tokens, drafted = [*sequence.tokens[start:end], *piece.draft], len(piece.draft)
        return Chunk(
            tokens,
            start,
            [table.blocks for table in sequence.cache.tables],
            piece.logit_rows + drafted,
            embeddings,
            drafted,
            job.variant,
            job.prompt.tiles,
        )

    def _branches(self, piece: Slice) -> list[Chunk]:
        tables = piece.sequence.cache.branch(len(piece.branches))
        pairs = zip(piece.branches, tables, strict=False)
        return [Chunk([token], piece.start, table, 1, variant=piece.sequence.job.variant) for token, table in pairs]

    def _run(self, batch: list[tuple[Slice, list[Chunk]]]) -> None:
        batch = [(piece, chunks) for piece, chunks in batch if piece.sequence.job not in self._failed]
        if not batch:
            return
        try:
            logits = self._runner.run([chunk for _, chunks in batch for chunk in chunks])
        except Exception as error:
            if len(batch) == 1 or not self._runner.repeatable:
                for piece, _ in batch:
                    self._fail(piece.sequence.job, error)
            else:
                # Nothing was committed, so each can run again alone, and only the one at fault fails.
                for item in batch:
                    self._run([item])
            return
        row, self._ran_at = 0, time.monotonic()
        for piece, chunks in batch:
            rows = logits[row : (row := row + sum(chunk.logit_rows for chunk in chunks))]
            piece.sequence.served_at = self._ran_at
            if piece.sequence.job not in self._failed:
                with self._isolated(piece.sequence.job):
                    if piece.branches and piece.sequence.crossroads:
                        self._settle(piece, piece.sequence.crossroads, rows)
                    elif piece.draft:
                        self._verify(piece, chunks[0], rows)
                    else:
                        self._advance(piece, rows)

    def _settle(self, piece: Slice, crossroads: Crossroads, logits: Floats) -> None:
        """Keeps the winning branch, and goes on from the logits that it already has."""
        sequence, futures = piece.sequence, dict(zip(piece.branches, logits, strict=False))
        token, lookahead = crossroads.choose(futures, sequence.sampler)
        sequence.cache.adopt(piece.branches.index(token) if token in futures else 0)
        self._emit(sequence, token, crossroads.logits, lookahead)
        if not sequence.finish:
            sequence.cache.commit(1)
            if not sequence.gap:
                self._extend(sequence, futures[token])

    def _verify(self, piece: Slice, chunk: Chunk, logits: Floats) -> None:
        """Samples as usual, and goes on to the next row for as long as the draft turns out right."""
        sequence, kept = piece.sequence, 0
        try:
            for row, guess in zip(logits, [*piece.draft, None], strict=True):
                sequence.cache.commit(1)
                kept += 1
                if self._extend(sequence, row) != [guess] or sequence.finish:
                    break
        finally:  # a block that was committed may be shared, whatever becomes of this sequence
            self._runner.keep(chunk, kept)

    def _advance(self, piece: Slice, logits: Floats) -> None:
        sequence, job = piece.sequence, piece.sequence.job
        sequence.cache.commit(piece.end - piece.start)
        # Every row but that of the sequence's last token predicts a token of the prompt.
        following = sequence.tokens[piece.end - piece.logit_rows + 1 : piece.end + 1]
        for row, token in zip(logits, following, strict=False):
            sequence.prompt_scores.append(score(row, token, job.top_logprobs or 0))
        if sequence.gap:
            self._updates.append((job, Progress()))
            return
        for choice in [sequence] if sequence.replying else self._fork(sequence):
            self._extend(choice, logits[-1])

    def _fork(self, first: Sequence) -> list[Sequence]:
        """Forks a computed prompt into the job's choices."""
        self._updates.append((first.job, PromptDone(first.prompt_scores)))
        others = [Sequence(first.job, self._runner, self._pools, choice) for choice in range(1, first.job.choices)]
        for sequence in (first, *others):
            sequence.replying = True
        for other in others:
            self._scheduler.add_fork(first, other)
        return [first, *others]

    def _extend(self, sequence: Sequence, logits: Floats) -> list[int]:
        job = sequence.job
        if not job.max_tokens:
            return self._emit(sequence, None, logits)
        if not job.decoding:
            return self._emit(sequence, sequence.sampler.pick(sequence.allowed(logits)), logits)
        sequence.crossroads = crossroads = sequence.survey(logits, job.decoding)
        if not crossroads.branches:
            token, lookahead = crossroads.choose({}, sequence.sampler)
            return self._emit(sequence, token, logits, lookahead)
        self._updates.append((job, Progress()))
        return []

    def _emit(
        self, sequence: Sequence, chosen: int | None, logits: Floats, lookahead: Lookahead | None = None
    ) -> list[int]:
        job = sequence.job
        tokens = [] if chosen is None else sequence.append(chosen)
        lookahead = lookahead if job.decoding and job.decoding.trace else None
        for token in tokens:
            scored = None if job.top_logprobs is None else score(logits, token, job.top_logprobs, lookahead)
            self._updates.append((job, Token(sequence.choice, token, scored, self._ran_at)))
        if reason := sequence.finish:
            self._scheduler.remove(sequence)
            self._updates.append((job, Finished(sequence.choice, reason)))
        return tokens

    @contextmanager
    def _isolated(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        if job not in self._failed:
            self._failed.add(job)
            self.cancel(job)
            self._updates.append((job, Failed(error)))
