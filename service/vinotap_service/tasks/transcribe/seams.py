"""Decides which of a window's segments to keep, and where the next window starts, so that no word is cut or lost."""

from dataclasses import dataclass, replace

from vinotap_service.engine.transcription import Heard
from vinotap_service.engine.transcription_rules import TICKS_A_SECOND
from vinotap_service.media.audio import RATE, Samples
from vinotap_service.media.audio_levels import find_pauses, quietest_place

_TICK = RATE // TICKS_A_SECOND
_EDGE = RATE  # a segment that ends this near to the window's end may have been cut by it
_LEAST_PROGRESS = RATE
_EARLIER, _LATER = 35 * RATE // 100, 15 * RATE // 100  # how far from a time its pause may lie; times tend to be late
_OVERSHOOT = 2 * RATE  # how far past a long pause the model may put the end of what came before it
_MARGIN = RATE // 5
_CLEAR_PAUSE, _LONG_PAUSE = 3 * RATE // 10, RATE
_SHORTEST_WINDOW = 20 * RATE


@dataclass(frozen=True, slots=True)
class Span:
    """A segment. Its times are samples from the start of its window."""

    start: int
    end: int
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class Seam:
    kept: list[Span]
    resume: int  # the sample at which the next window starts
    claims_end: bool = False  # whether the model says that no speech follows in this window


def clear_pause(samples: Samples) -> int | None:
    """The middle of a window's last pause, if that is late in it. It makes a surer seam than the model's times."""
    middles = [(start + min(end, len(samples))) // 2 for start, end in find_pauses(samples, _CLEAR_PAUSE)]
    return middles[-1] if middles and middles[-1] >= _SHORTEST_WINDOW else None


def find_seam(heard: Heard, first_timestamp: int, length: int, ends_in_pause: bool) -> Seam | None:
    """None if the window has no place to resume from. That cannot happen to one that `ends_in_pause`."""
    spans, start, text = list[Span](), None, list[int]()
    for token in heard.tokens:
        time = min((token - first_timestamp) * _TICK, length)
        if token < first_timestamp:
            text.append(token)
        elif start is None:
            start = time
        else:
            spans.append(Span(start, time, text))
            start, text = None, []
    # The model opens one more segment to say that speech goes on past the window.
    claims_end = heard.is_complete and start is None
    if claims_end and not ends_in_pause and spans and spans[-1].end > length - _EDGE:
        spans, claims_end = spans[:-1], False
    is_whole = ends_in_pause and heard.is_complete and text
    if spans and spans[-1].end >= _LEAST_PROGRESS and not is_whole:
        return Seam(spans, spans[-1].end, claims_end)
    if not ends_in_pause:
        return None
    return Seam([*spans, Span(start or 0, length, text)] if text else spans, length)


def moved_to_pause(seam: Seam, samples: Samples) -> Seam:
    """The model's time for a segment's end may lie in the next word, which the next window would then miss."""
    if seam.resume + _LATER > len(samples):
        return seam
    *earlier, last = seam.kept
    resume = quietest_place(samples[: seam.resume + _LATER], max(seam.resume - _EARLIER, last.start))
    return Seam([*earlier, replace(last, end=resume)], resume, seam.claims_end)


def doubtful_pause(seam: Seam, samples: Samples) -> int | None:
    """A place in a long pause that ends just before the seam. The last segment may or may not hold what follows it."""
    first, pauses = seam.kept[-1].start if seam.kept else seam.resume, find_pauses(samples, _LONG_PAUSE)
    near = (end for start, end in pauses if first < start and 0 < seam.resume - end < _OVERSHOOT)
    return end - 2 * _MARGIN if (end := next(near, None)) else None


def trimmed(spans: list[Span], samples: Samples) -> list[Span]:
    """The model counts a long pause as part of the segment before it or after it."""
    pauses = find_pauses(samples, _LONG_PAUSE) if spans else []
    return [_without(pauses, span) for span in spans]


def _without(pauses: list[tuple[int, int]], span: Span) -> Span:
    for start, end in pauses:
        if start - _MARGIN <= span.start < end - _MARGIN and end < span.end:
            span = replace(span, start=end - _MARGIN)
        elif span.start < start and start + _MARGIN < span.end <= end + _MARGIN:
            span = replace(span, end=start + _MARGIN)
    return span
