"""One choice of a job, as it grows."""

from typing import TYPE_CHECKING

from vinotap_service.engine.cache.coordinator import SequenceCache
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Finish, Job
from vinotap_service.engine.logprobs import Floats, Score
from vinotap_service.engine.runner import Runner
from vinotap_service.engine.sampling import Sampler

if TYPE_CHECKING:
    from vinotap_service.engine.decoding.plain import Strategy

_FEW_TOKENS = 8


class Sequence:
    """Prefill and decode are one mechanism: a sequence has tokens, and each step computes some that are not cached."""

    strategy: "Strategy"  # set by the engine

    def __init__(self, job: Job, runner: Runner, pools: list[BlockPool], guide: Guide | None, choice: int) -> None:
        self.job = job
        self.choice = choice
        self.tokens = list(job.prompt.tokens)
        self.cache = SequenceCache(runner, pools, job, self.tokens)
        self.sampler = Sampler(job.sampling, self.tokens, choice)
        self.guide = guide and guide.fork()
        self.prompt_scores: list[Score] = []
        self.started = choice > 0  # only the first choice reports the job's start
        self.prefilled = False  # its prompt has been computed, even if it was preempted since
        self.branches: tuple[int, ...] = ()  # next tokens for a step to try side by side, once all tokens are computed
        self.branch_limit = 0  # the most branches that its strategy may ever ask for
        self.place = (0.0, 0)  # in the queue: a time, and a ticket that breaks ties
        self.turn_ends_at = 0  # the length from which waiting sequences may preempt it
        self.alone_until = 0  # after a failed step, it shares none until this many tokens are computed
        self.served_at = 0.0  # when it last had a step, or arrived

    def allowed(self, logits: Floats) -> Floats:
        return self.guide.mask(logits) if self.guide else logits

    def pick(self, logits: Floats) -> int:
        """Samples a token that the guide allows."""
        allowed = self.allowed(logits)
        while True:
            token = self.sampler.pick(allowed)
            if not (self.guide and self.guide.strikes([token], allowed)):
                return token

    def append(self, chosen: int) -> list[int]:
        """Appends a token, and then any that its grammar forces. One step computes them all."""
        length, self.branches = len(self.tokens), ()
        token: int | None = chosen
        while token is not None:
            self.tokens.append(token)
            self.sampler.count(token)
            if not self.guide or self.finish:
                break
            self.guide.accept(token)
            # A token that skips its step has no logits to be scored by.
            token = self.guide.forced() if self.job.top_logprobs is None else None
        return self.tokens[length:]

    @property
    def is_decoding(self) -> bool:
        """False during prefill, and while recomputing after preemption."""
        return self.prefilled and self.uncomputed <= _FEW_TOKENS

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.cache.computed

    @property
    def next_length(self) -> int:
        """With the position of its branches."""
        return len(self.tokens) + bool(self.branches)

    @property
    def order(self) -> tuple[float, ...]:
        """Lower goes first."""
        return -self.job.priority, *self.place

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. No cache hit may pass it."""
        if self.job.score_prompt and not self.prefilled:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    @property
    def finish(self) -> Finish | None:
        if self.generated and self.tokens[-1] in self.job.end_tokens:
            return "stop"
        return "length" if self.generated >= self.job.max_tokens else None
