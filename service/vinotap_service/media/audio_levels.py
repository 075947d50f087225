"""Finds silence and pauses in a recording by its loudness."""

import numpy as np
from numpy.typing import NDArray

from vinotap_service.media.audio import RATE, Samples

_FRAME = RATE // 10
_SILENT = 8  # of 32,768, or -72 dB: above dither, and far below any speech that can be made out
_STEADY = 1.6  # 4 dB
_QUIET = 0.03  # 30 dB below the loudest


def leading_silence(samples: Samples) -> int:
    """How many samples come before the first sound."""
    [loud] = np.nonzero(_levels(samples) > _SILENT)
    return int(loud[0]) * _FRAME if len(loud) else len(samples)


def quietest_place(samples: Samples, earliest: int) -> int:
    """The middle of the quietest tenth of a second from `earliest` on, which is likely to lie between two words."""
    return earliest + int(_levels(samples[earliest:]).argmin()) * _FRAME + _FRAME // 2


def find_pauses(samples: Samples, shortest: int) -> list[tuple[int, int]]:
    """The start and the end of each quiet stretch."""
    levels = _levels(samples)
    edges = np.flatnonzero(np.diff(levels < _QUIET * levels.max(), prepend=False, append=False)).reshape(-1, 2)
    return [(start, end) for start, end in (edges * _FRAME).tolist() if end - start >= shortest]


def is_steady(samples: Samples) -> bool:
    """True of hiss and hum. Speech rises and falls with each syllable."""
    levels = _levels(samples)
    return bool(levels.max() < _STEADY * np.median(levels))


def _levels(samples: Samples) -> NDArray[np.float32]:
    """The RMS of each frame, without any constant offset. The last frame is filled up with its own reflection."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME), "symmetric").reshape(-1, _FRAME)
    levels: NDArray[np.float32] = frames.std(axis=1, dtype=np.float32)
    return levels
