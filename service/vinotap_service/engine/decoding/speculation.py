"""Speculative decoding: guess the next tokens, by prompt lookup or with a draft model, and check them in one step.

A draft never changes a reply. Each token is still sampled from its own logits, and the next row is used only if that
token was the one drafted.
"""

import logging
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from vinotap_service.engine.decoding.acceptance import Guess
from vinotap_service.engine.decoding.draft_lengths import DraftLengths
from vinotap_service.engine.decoding.draft_model import Drafting, DraftModel
from vinotap_service.engine.decoding.plain import Pick, Strategy
from vinotap_service.engine.decoding.prompt_lookup import Lookup
from vinotap_service.engine.logprobs import Floats
from vinotap_service.engine.runner import Draft, Runner
from vinotap_service.engine.scheduler import Scheduled, SchedulerConfig
from vinotap_service.engine.sequence import Sequence

log = logging.getLogger(__name__)

_FULL_BATCH = 12  # sequences; from here a drafted token costs about as much as it might save
_USUAL_GUESSES = 4  # of a draft model, in a step
_CATCH_UP_SHARE = 0.3  # the draft reads a prompt if that takes at most this share of the reply's time
_USUAL_REPLY = 256  # tokens
_FADING = 0.99


class SpeculativeDecoding(Strategy):
    def __init__(self, runner: Runner, config: SchedulerConfig, draft: Draft | None) -> None:
        super().__init__(runner, config, draft)
        self._lengths = DraftLengths()
        self._lookups = WeakKeyDictionary[Sequence, Lookup]()
        self._model = draft and DraftModel(draft)

    def claim(self, sequence: Sequence) -> bool:
        if self._config.speculation and sequence.job.decoding is None:
            self._lookups[sequence] = Lookup(sequence.tokens, sequence.job.prediction)
        return sequence in self._lookups

    def propose(self, batch: list[Scheduled], spare_tokens: int) -> list[tuple[Scheduled, list[int]]]:
        if len(batch) >= _FULL_BATCH:
            return []
        sequences, spent = [one.sequence for one in batch], 0.0
        guesses = {one: self._lookups[one].guess() if one.strategy is self else Guess() for one in sequences}
        # The first step of a batch size is a plain one, to learn what the draft's time is worth.
        if self._model and (plain := self._lengths.plain_seconds.get(len(batch))):
            began = time.monotonic()
            try:
                guesses |= self._consult(self._model, guesses, spare_tokens, plain)
            except Exception:  # the replies do not depend on it
                log.exception("The draft model failed, and is not used until the model is loaded again")
                self._model = None
            spent = (time.monotonic() - began) / plain
        lengths = self._lengths.choose(list(guesses.values()), spare_tokens, min(spent, 1))
        return [(one, guess.tokens[:n]) for one, guess, n in zip(batch, guesses.values(), lengths, strict=True) if n]

    def observe(self, batch: list[Scheduled], seconds: float) -> None:
        self._lengths.observe(len(batch), sum(len(one.draft) for one in batch), seconds)

    def sample(self, sequence: Sequence, scheduled: Scheduled, logits: Floats) -> Iterator[Pick]:
        for index, drafted in enumerate([*scheduled.draft, None], -1 - len(scheduled.draft)):
            token = sequence.pick(logits[index])
            yield Pick(token, logits[index], 0 if token == drafted else None)
            if sequence.uncomputed:  # the draft was wrong, or a grammar added tokens
                return

    def _consult(
        self, model: DraftModel, looked_up: dict[Sequence, Guess], spare_tokens: int, plain: float
    ) -> dict[Sequence, Guess]:
        """Runs the draft model for as long as its next step would raise this step's rate of tokens."""
        # A latency target for each token leaves no time for the draft to read a prompt.
        followed = model.follow([one for one in looked_up if one.strategy is self and not one.job.token_seconds])
        states = [
            state
            for sequence, state in followed.items()
            if state.is_open
            and sum(looked_up[sequence].chances) < sum(state.rate**count for count in range(1, _USUAL_GUESSES + 1))
            and state.lag * model.prefill_seconds <= _CATCH_UP_SHARE * min(_remaining(state), _USUAL_REPLY) * plain
        ]
        batch, spent = len(looked_up), 0.0
        while (rows := sum(len(state.guess.tokens) for state in states)) < spare_tokens:
            gain = sum(sum(state.guess.chances) for state in states)
            rate = (batch + gain) / ((self._lengths.cost(batch, rows) if rows else 1) + spent)
            row_price = rate * self._lengths.row_cost(batch, rows)
            open_states = (state for state in states if state.is_open and len(state.guess.tokens) < _remaining(state))
            profits = {
                state: profit for state in open_states if (profit := state.guess.chance * state.rate - row_price) > 0
            }
            if sum(profits.values()) <= rate * model.step_seconds / plain:
                break
            model.extend(list(profits))
            spent += model.step_seconds / plain
        if states and not spent:
            model.step_seconds *= _FADING  # or one stall could make the draft look too slow for ever
        for state in states:
            state.end()
        better = (state for state in states if sum(state.guess.chances) > sum(looked_up[state.sequence].chances))
        return {state.sequence: state.guess for state in better}


def _remaining(state: Drafting) -> int:
    """How many tokens could still be drafted."""
    return state.sequence.job.max_tokens - state.sequence.generated - 1
