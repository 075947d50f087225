"""Whisper's input: the log-mel spectrogram of 30 seconds."""

import numpy as np

from vinotap_service.engine.logprobs import Floats
from vinotap_service.media.audio import RATE, Samples

WINDOW = 30 * RATE
_FFT, _HOP = 400, 160
FRAMES = WINDOW // _HOP
_DECADES = 8  # of power that are kept below the loudest


class LogMel:
    def __init__(self, bands: int) -> None:
        self._taper = (np.hanning(_FFT + 1)[:-1] / 32768).astype(np.float32)
        self._filters = []  # each with the frequency bins that it covers
        for weights in _mel_filters(bands):
            first, last = np.flatnonzero(weights)[[0, -1]]
            self._filters.append((slice(first, last + 1), weights[first : last + 1]))

    def __call__(self, samples: Samples) -> Floats:
        """[1, bands, FRAMES], as if silence followed the samples."""
        padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), _FFT // 2, "reflect")
        heard = min(FRAMES, (len(samples) + _FFT) // _HOP)
        frames = np.lib.stride_tricks.sliding_window_view(padded, _FFT)[::_HOP][:heard]
        spectrum = np.fft.rfft(frames * self._taper)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        mel = np.zeros((1, len(self._filters), FRAMES), np.float32)
        # Not one matrix product: BLAS would leave its threads spinning on the cores that the encoder needs next.
        for band, (bins, weights) in enumerate(self._filters):
            mel[0, band, :heard] = np.einsum("b,bt->t", weights, power[bins])
        levels = np.log10(np.maximum(mel, 1e-10))
        features: Floats = np.maximum(levels, levels.max() - _DECADES) / 4 + 1
        return features


def _mel_filters(bands: int) -> Floats:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 15 mel (1 kHz) and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(_FFT, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, one, [0, 2 / (one[2] - one[0]), 0]) for one in corners], np.float32)
