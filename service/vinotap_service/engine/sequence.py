"""One choice of a job, as it grows."""

from vinotap_service.engine.cache.coordinator import SequenceCache
from vinotap_service.engine.cache.pool import BlockPool
from vinotap_service.engine.decoding.lookahead import Crossroads, LookaheadParams
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Finish, Job
from vinotap_service.engine.logprobs import Floats, Score
from vinotap_service.engine.runner import Runner
from vinotap_service.engine.sampling import Sampler
from vinotap_service.engine.speculation import Lookup

_FEW_TOKENS = 8


class Sequence:
    """There is no prefill or decode phase: a sequence has tokens, some of them computed, and steps close the gap."""

    def __init__(self, job: Job, runner: Runner, pools: list[BlockPool], choice: int = 0) -> None:
        self.job = job
        self.choice = choice
        self.tokens = list(job.prompt.tokens)
        self.cache = SequenceCache(runner, pools, job, self.tokens)
        self.sampler = Sampler(job.sampling, self.tokens, choice)
        self.guide = job.guidance and Guide(job.guidance, job.end_tokens)
        self.lookup = Lookup(self.tokens, job.prediction)
        self.prompt_scores: list[Score] = []
        self.started = choice > 0  # only the first choice reports the job's start
        self.replying = False  # its prompt has been computed once
        self.crossroads: Crossroads | None = None  # awaits a step while the gap is 0
        self.place = (0.0, 0)  # in the queue: a time, and a ticket that breaks ties
        self.turn_ends_at = 0  # the length from which it must yield to those who wait
        self.served_at = 0.0  # when it last had a step, or came

    def allowed(self, logits: Floats) -> Floats:
        return self.guide.mask(logits) if self.guide else logits

    def survey(self, logits: Floats, rule: LookaheadParams) -> Crossroads:
        adjusted = self.sampler.adjust(self.allowed(logits))
        return Crossroads(logits, adjusted, self.job.sampling, rule, self.generated, self.job.end_tokens)

    def append(self, chosen: int) -> list[int]:
        """Appends a token, and then any that its guide leaves no choice about, for one step to compute."""
        length = len(self.tokens)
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
    def streaming(self) -> bool:
        """Whether a step would give it a token at little cost, as against one that has a prompt to compute."""
        return self.replying and self.gap <= _FEW_TOKENS

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt.tokens)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.cache.computed

    @property
    def order(self) -> tuple[float, ...]:
        """Lower goes first."""
        return -self.job.priority, *self.place

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. No cache hit may pass it."""
        if self.job.score_prompt and not self.replying:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    @property
    def finish(self) -> Finish | None:
        if self.generated and self.tokens[-1] in self.job.end_tokens:
            return "stop"
        return "length" if self.generated >= self.job.max_tokens else None
