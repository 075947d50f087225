"""Fair queueing between the tenants of one engine: whoever has had more than an equal share sits steps out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Protocol

from vinotap_service.engine.pacing import Costs, Span
from vinotap_service.engine.sequence import Sequence

# A tenant, and whether these are its suggestions. They count apart, so that an editor cannot crowd out a chat.
Flow = tuple[str, bool]

_SLACK_SECONDS = 0.05  # flows that are this close run in one batch
_HEAD_START_SECONDS = 0.25  # for a flow that has been idle, so that a short request is hardly delayed
_GAP_SECONDS = 0.25  # a flow that returns within this time was only between two requests
_MEMORY_SECONDS = 5


class Work(Protocol):
    """One sequence's part of a step."""

    sequence: Sequence
    image_tokens: int
    new_tokens: int

    @property
    def spans(self) -> list[Span]: ...


def flow_of(sequence: Sequence) -> Flow:
    return sequence.job.tenant, sequence.job.priority > 0


class Shares:
    """Flows get equal time. A large batch makes many more tokens in that time than a small one, so in a crowd no
    flow's tokens are charged less than the smallest flow's have cost, and flows get equal tokens.
    """

    def __init__(self, costs: Costs | None, crowd: int | None) -> None:
        self.by_tokens = False
        self._costs = costs
        self._crowd = crowd or math.inf
        self._leads: dict[Flow, float] = {}  # the seconds that each has been charged beyond its share
        self._seen: dict[Flow, float] = {}
        self._sizes: dict[Flow, int] = {}  # the sequences that each has, or last had
        self._used: dict[Flow, tuple[float, float]] = {}  # recent seconds and tokens

    @property
    def contested(self) -> bool:
        """Whether several flows have run lately."""
        return len(self._leads) > 1

    def split(
        self, running: list[Sequence], waiting: list[Sequence], now: float
    ) -> tuple[list[Sequence], list[Sequence]]:
        """The sequences that are due a step, the most due first, and those that are ahead of their share."""
        flows = set(map(flow_of, running))
        self._seen = {flow: at for flow, at in self._seen.items() if now - at < _MEMORY_SECONDS}
        self._seen |= dict.fromkeys(flows, now)
        self._used = {flow: self._used.get(flow, (0, 0)) for flow in self._seen}
        leads = {flow: self._leads.get(flow, -_HEAD_START_SECONDS) for flow in self._seen}
        is_crowded = len(running) + len(waiting) >= self._crowd and len({tenant for tenant, _ in leads}) > 1
        self.by_tokens = is_crowded and self._costs is not None
        if self.by_tokens:  # else one step of a crowd, between two requests of another tenant, outweighs both
            flows |= {flow for flow, at in self._seen.items() if now - at < _GAP_SECONDS}
            sizes = Counter(map(flow_of, running + waiting))
            self._sizes = {flow: sizes[flow] or self._sizes.get(flow, 1) for flow in flows}
        least = min((leads[flow] for flow in flows), default=0)
        # Only downwards, or a series of newcomers could put one flow ever further ahead.
        self._leads = {flow: max(lead - max(least, 0), -_HEAD_START_SECONDS) for flow, lead in leads.items()}
        due = [one for one in running if leads[flow_of(one)] <= least + _SLACK_SECONDS]
        ahead = [one for one in running if leads[flow_of(one)] > least + _SLACK_SECONDS]
        ahead.sort(key=lambda one: one.served_at)
        if not due:
            return ahead[:1], ahead[1:]
        return sorted(due, key=lambda one: leads[flow_of(one)]), ahead

    def charge(self, work: Iterable[Work], seconds: float) -> None:
        """Divides a step's time by what each flow's spans and image tokens would have cost alone."""
        spans, images, tokens, variant = defaultdict[Flow, list[Span]](list), Counter[Flow](), Counter[Flow](), ""
        for one in work:
            flow, variant = flow_of(one.sequence), one.sequence.job.variant
            spans[flow] += one.spans
            images[flow] += one.image_tokens
            tokens[flow] += one.new_tokens
        costs = self._costs if len(spans) > 1 else None
        alone = {flow: costs.step(variant, spans[flow]) + costs.picture(images[flow]) if costs else 0 for flow in spans}
        price = 0.0
        if self._costs and self.by_tokens:  # capped, or one caller's long prompts would bring a crowd to a halt
            smallest = min(self._sizes, key=self._sizes.__getitem__)
            price = min(self._token_seconds(smallest), self._costs.step(variant, [(0, 1)]))
        for flow in spans:
            own = seconds * (alone[flow] / sum(alone.values()) if alone[flow] else 1 / len(spans))
            (spent, made), kept = self._used[flow], math.exp(-own / _MEMORY_SECONDS)
            self._used[flow] = kept * spent + own, kept * made + tokens[flow]
            self._leads[flow] += own + max(price - self._token_seconds(flow), 0) * tokens[flow]

    def _token_seconds(self, flow: Flow) -> float:
        """What a generated token has lately cost, with its part of the prefills."""
        spent, made = self._used[flow]
        return spent / made if made else math.inf
