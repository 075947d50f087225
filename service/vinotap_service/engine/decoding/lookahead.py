"""Future-entropy sampling: try the likeliest tokens, and favour those that leave many ways to go on."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from vinotap_service.engine.decoding.plain import Pick, Strategy
from vinotap_service.engine.logprobs import Candidate, Floats, Lookahead, peak_of, top_indices
from vinotap_service.engine.runner import Draft, Runner
from vinotap_service.engine.sampling import GREEDY_BELOW, Sampler, Sampling, candidates, truncates
from vinotap_service.engine.scheduler import Scheduled, SchedulerConfig
from vinotap_service.engine.sequence import Sequence

_LEAST_ENTROPY = 1e-6
_TYPICAL_BRANCHES = 3  # per token, on average


@dataclass(frozen=True, slots=True)
class LookaheadParams:
    """Alpha, the weight of entropy against probability, follows a sine wave. Amplitude 0 fixes it at `offset`."""

    period: float = 16
    amplitude: float = 0.6
    offset: float = -0.2
    phase: float = 0
    candidates: int = 12
    top_n: int = 20
    confidence_threshold: float = 0.8
    trace: bool = False

    @property
    def rows_per_token(self) -> int:
        return min(_TYPICAL_BRANCHES, self.candidates)

    def alpha_at(self, position: int) -> float:
        wave = math.sin(2 * math.pi * position / self.period + self.phase)
        return min(max(self.offset + self.amplitude * wave, -1), 1)


class LookaheadDecoding(Strategy):
    def __init__(self, runner: Runner, config: SchedulerConfig, draft: Draft | None) -> None:
        super().__init__(runner, config, draft)
        self._pending = WeakKeyDictionary[Sequence, CandidateSet]()

    def claim(self, sequence: Sequence) -> bool:
        if isinstance(params := sequence.job.decoding, LookaheadParams):
            sequence.branch_limit = params.candidates
        return isinstance(params, LookaheadParams)

    def sample(self, sequence: Sequence, scheduled: Scheduled, logits: Floats) -> Iterator[Pick]:
        job, sampler, row = sequence.job, sequence.sampler, logits[-1]
        assert isinstance(job.decoding, LookaheadParams)
        if scheduled.branches:
            futures = dict(zip(scheduled.branches, logits, strict=False))
            yield (pick := self._pending.pop(sequence).choose(futures, sampler))
            if sequence.uncomputed:  # a grammar added tokens
                return
            row = futures[pick.token]
        allowed = sequence.allowed(row)
        while True:
            adjusted = sampler.adjust(allowed)
            options = CandidateSet(row, adjusted, job.sampling, job.decoding, sequence.generated, job.end_tokens)
            if not (sequence.guide and sequence.guide.strikes(options.tokens, allowed)):
                break
        if options.branches:
            self._pending[sequence], sequence.branches = options, tuple(options.branches)
        else:
            yield options.choose({}, sampler)


class CandidateSet:
    """The candidates for one position. Unless there is only one, a step must compute what follows each `branch`."""

    def __init__(
        self,
        logits: Floats,
        adjusted: Floats,
        sampling: Sampling,
        params: LookaheadParams,
        position: int,
        end_tokens: frozenset[int],
    ) -> None:
        self._logits = logits.copy()  # the next step overwrites the runner's buffer
        self._params = params
        self._alpha = params.alpha_at(position)
        self._end_tokens = end_tokens
        self._greedy = sampling.temperature < GREEDY_BELOW
        sampling = replace(sampling, temperature=1) if self._greedy else sampling
        _, weights = candidates(adjusted, Sampling(sampling.temperature))
        self._confidence = 1 / float(weights.sum())  # the likeliest token weighs 1
        tokens = np.array([weights.argmax()])
        if self._confidence < params.confidence_threshold:
            # Each filter keeps the likeliest few, so it is enough to know how many pass.
            tokens = top_indices(weights, params.candidates)
            tokens = tokens[(weights[tokens] > 0) & (weights[tokens] >= sampling.min_p)]
            if truncates(replace(sampling, min_p=0)):
                tokens = tokens[: len(candidates(adjusted, sampling)[1])]
        self._weights = dict(zip(tokens.tolist(), weights[tokens].tolist(), strict=True))  # likeliest first

    @property
    def tokens(self) -> list[int]:
        return list(self._weights)

    @property
    def branches(self) -> list[int]:
        return [token for token in self._weights if token not in self._end_tokens] if len(self._weights) > 1 else []

    def choose(self, futures: dict[int, Floats], sampler: Sampler) -> Pick:
        """`futures` has the logits after each branch. A branch that did not fit in the step cannot win."""
        if len(self._weights) == 1:
            [token] = self._weights
            return Pick(token, self._logits, None, self._trace([(token, self._confidence, None, 1)]))
        tokens = [token for token in self._weights if token in futures or token in self._end_tokens]
        p = np.array([self._weights[token] for token in tokens])
        p /= sum(self._weights.values())
        entropies = {token: _entropy(logits, self._params.top_n) for token, logits in futures.items()}
        scores, goes_on = p.copy(), np.array([token in futures for token in tokens])
        if futures:  # an end token keeps its own probability, and the others share the rest
            h = np.array([entropies[token] for token in tokens if token in futures])
            merit = p[goes_on] ** (1 - max(0, self._alpha)) * h ** (1 - max(0, -self._alpha))
            scores[goes_on] = merit / merit.sum() * (1 - p[~goes_on].sum())
        winner = tokens[scores.argmax()] if self._greedy else sampler.draw(np.array(tokens), scores.astype(np.float32))
        rows = zip(tokens, p.tolist(), map(entropies.get, tokens), scores.tolist(), strict=True)
        return Pick(winner, self._logits, list(futures).index(winner) if winner in futures else None, self._trace(rows))

    def _trace(self, rows: Iterable[tuple[int, float, float | None, float]]) -> Lookahead | None:
        return Lookahead(self._alpha, [Candidate(*row) for row in rows]) if self._params.trace else None


def _entropy(logits: Floats, top_n: int) -> float:
    top_n = min(top_n, len(logits))
    shifted = logits[top_indices(logits, top_n)].astype(np.float64) - peak_of(logits)
    weights = np.exp(shifted)
    nats = math.log(weights.sum()) - float(weights @ shifted) / float(weights.sum())
    return max(nats / math.log(top_n), _LEAST_ENTROPY)
