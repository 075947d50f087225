"""Finds small print in an image: a low band of upright strokes, with the same plain ground above and below it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_CONTRAST = 32  # of 255 grey levels, between neighbouring pixels: more than noise, less than pale print
_STRIDE = 16  # the image is scanned in overlapping vertical strips that are twice this wide; a power of two
_LOWEST, _TALLEST = 5, 32  # lower bands are rules, dots or past reading, and taller ones are not small print
_FEWEST_EDGES = 4  # in a band's average row: both sides of two strokes
_PLAIN = 3  # how many times more contrast a band has than the ground beside it, which tells print from texture
_FAINT = 3  # JPEG's ringing has less than a third of the contrast of the stroke that causes it
_RINGING = 7  # rows: how far from a stroke JPEG's ringing reaches
_EVEN = 10  # the grounds above and below print differ by less than a tenth of its contrast, unlike those of a skyline
_MARGIN = 2  # rows of ground that are looked at on each side of a band
_REACH = 2  # strips on each side in which a band's line is followed

Indices = NDArray[np.intp]


def smallest_print(image: Image.Image) -> int | None:
    """The height in pixels of the lowest line of print, or None if the image has no small print."""
    grey = np.pad(np.asarray(image.convert("L")), ((0, 0), (2, -image.width % _STRIDE + _STRIDE)), "edge")
    edges, contrast = _scan(grey)
    strip, top, bottom = _bands(_inked(contrast))
    ink = _mean(contrast, strip, top, bottom)
    ground = np.maximum(_mean(contrast, strip, top - _MARGIN, top), _mean(contrast, strip, bottom, bottom + _MARGIN))
    ground_change = np.abs(_shade(grey, strip, top - _MARGIN) - _shade(grey, strip, bottom + _MARGIN - 1))
    ground_change[(top == 0) | (bottom == len(grey))] = 0  # at the image's border, there is no ground to compare
    is_print = _mean(edges, strip, top, bottom) >= _FEWEST_EDGES
    is_print &= (ground <= ink / _PLAIN) & (ground_change <= ink / _EVEN)
    if not is_print.any():
        return None
    heights = _line_heights(strip[is_print], top[is_print], bottom[is_print])
    return int(heights.min()) if len(heights) else None


def _scan(grey: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """For each strip and row: the number of edges, and the largest difference between neighbouring pixels."""
    left, right = grey[:, :-1], grey[:, 1:]
    steps = np.maximum(left, right) - np.minimum(left, right)
    rises, falls = (steps >= _CONTRAST) & (right > left), (steps >= _CONTRAST) & (right < left)
    # A soft edge is several steps in one direction, and counts once.
    edges = (rises[:, 1:] & ~rises[:, :-1]) | (falls[:, 1:] & ~falls[:, :-1])
    return _by_strip(np.add, edges.view(np.uint8)), _by_strip(np.maximum, steps[:, 1:])


def _by_strip(combine: np.ufunc, values: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Combines columns in pairs, since numpy is slow to reduce a short axis."""
    for _ in range(_STRIDE.bit_length() - 1):
        values = combine(values[:, ::2], values[:, 1::2])
    strips: NDArray[np.uint8] = combine(values[:, :-1], values[:, 1:]).T
    return strips


def _inked(contrast: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Leaves out rows that are faint beside those near them: JPEG's ringing would make print seem taller."""
    padded, rows = np.pad(contrast, ((0, 0), (_RINGING, _RINGING))), contrast.shape[1]
    nearby = np.maximum.reduce([padded[:, shift : shift + rows] for shift in range(2 * _RINGING + 1)])
    inked: NDArray[np.bool_] = contrast >= np.maximum(nearby // _FAINT, _CONTRAST)
    return inked


def _bands(inked: NDArray[np.bool_]) -> tuple[Indices, Indices, Indices]:
    """The strip, the first row and the end of each run of inked rows that is as high as small print."""
    strips, rows = np.nonzero(np.diff(inked, prepend=False, append=False))
    strip, top, bottom = strips[::2], rows[::2], rows[1::2]
    low = (bottom - top >= _LOWEST) & (bottom - top <= _TALLEST)
    return strip[low], top[low], bottom[low]


def _mean(values: NDArray[np.uint8], strip: Indices, top: Indices, bottom: Indices) -> NDArray[np.float64]:
    """Over the rows of each band. Rows outside of the image count as zero."""
    totals = np.pad(values, ((0, 0), (1, 0))).cumsum(axis=1, dtype=np.int32)
    sums = totals[strip, bottom.clip(max=values.shape[1])] - totals[strip, top.clip(min=0)]
    means: NDArray[np.float64] = sums / (bottom - top)
    return means


def _shade(grey: NDArray[np.uint8], strip: Indices, row: Indices) -> NDArray[np.float64]:
    """The mean grey of one row in each strip."""
    columns = strip[:, None] * _STRIDE + np.arange(2 * _STRIDE)
    shades: NDArray[np.float64] = grey[row.clip(0, len(grey) - 1)[:, None], columns].mean(axis=1)
    return shades


def _line_heights(strip: Indices, top: Indices, bottom: Indices) -> NDArray[np.uint8]:
    """Strips overlap, so print shows in two in a row, and a band that does not is left out.

    A band may hold only short letters, such as "on", so each counts as the tallest one beside it.
    """
    heights = np.zeros((strip.max() + 1 + 2 * _REACH, bottom.max()), np.uint8)
    for row in range(_TALLEST):
        heights[strip + _REACH, np.minimum(top + row, bottom - 1)] = bottom - top
    beside = heights[strip + np.arange(2 * _REACH + 1)[:, None], (top + bottom) // 2]
    tallest: NDArray[np.uint8] = beside.max(axis=0)[beside[_REACH + 1] > 0]
    return tallest
