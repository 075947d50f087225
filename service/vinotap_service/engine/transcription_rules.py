"""Whisper's control tokens, and the rules for which token may come next.

A transcript is a series of segments, each a start time, text and an end time: <|0.00|> Hello.<|1.20|><|1.20|> Yes...
"""

from dataclasses import dataclass

import numpy as np

from vinotap_service.engine.logprobs import Floats

TICKS_A_SECOND = 50  # of timestamp tokens
_LATEST_FIRST_TICK = 50


@dataclass(frozen=True, slots=True)
class SpeechTokens:
    """The vocabulary has text, then `end`, then the other control tokens, and then the timestamps."""

    end: int
    start: int
    previous: int  # opens a prompt
    transcribe: int
    translate: int
    no_speech: int
    first_timestamp: int
    languages: dict[str, int]  # by code. Empty for a model that knows only English
    suppressed: list[int]  # text that is not speech, such as brackets

    def prefix(self, prompt: list[int], language: str, translate: bool) -> list[int]:
        task = [self.languages[language], self.translate if translate else self.transcribe] if self.languages else []
        return [*([self.previous, *prompt] if prompt else []), self.start, *task]


def allowed_logprobs(logits: Floats, written: list[int], tokens: SpeechTokens) -> Floats:
    """The log probabilities of the token after `written`, with -inf for those that would break the format."""
    scores, first = logits.copy(), tokens.first_timestamp
    scores[tokens.suppressed] = scores[tokens.end + 1 : first] = -np.inf
    if not written:
        scores[:first] = scores[first + _LATEST_FIRST_TICK + 1 :] = -np.inf
    elif written[-1] < first:  # within a segment, which must end later than it began
        scores[first : next(token for token in reversed(written) if token >= first) + 1] = -np.inf
    elif len(written) == 1 or written[-2] >= first:  # a segment has just begun
        scores[first:] = -np.inf
    else:  # a segment has just ended
        scores[: tokens.end] = scores[first : written[-1]] = -np.inf
    scores -= scores.max()
    weights = np.exp(scores)
    # A time's probability is spread over its neighbours, so the timestamps compete with text as one.
    if (total := weights[first:].sum()) > weights[:first].max():
        scores[:first] = -np.inf
    else:
        total += weights[:first].sum()
    scores -= np.log(total)
    return scores
