"""Plain decoding, one token per step. It is also the base class: other strategies override what differs."""

from collections.abc import Iterator
from typing import NamedTuple

from vinotap_service.engine.logprobs import Floats, Lookahead
from vinotap_service.engine.runner import Draft, Runner
from vinotap_service.engine.scheduler import Scheduled, SchedulerConfig
from vinotap_service.engine.sequence import Sequence


class Pick(NamedTuple):
    token: int
    logits: Floats  # those that it was picked from
    computed_in: int | None = None  # which of the sequence's chunks in this step has computed it already, if any
    trace: Lookahead | None = None


class Strategy:
    """An engine has one instance of each. A strategy only proposes and picks tokens; the engine commits them."""

    def __init__(self, runner: Runner, config: SchedulerConfig, draft: Draft | None) -> None:
        self._config = config

    def claim(self, sequence: Sequence) -> bool:
        """Whether this strategy decodes a new sequence."""
        return True

    def propose(self, batch: list[Scheduled], spare_tokens: int) -> list[tuple[Scheduled, list[int]]]:
        """Drafts for its own sequences, in a step that only decodes."""
        return []

    def observe(self, batch: list[Scheduled], seconds: float) -> None:
        """Follows each step that only decodes."""

    def sample(self, sequence: Sequence, scheduled: Scheduled, logits: Floats) -> Iterator[Pick]:
        """Each pick is committed before the next is asked for, so that penalties and grammars see it.

        The step's picks end with the first that is not computed yet. If there is none, set `sequence.branches`.
        """
        yield Pick(sequence.pick(logits[-1]), logits[-1])
