"""A phrase from a small formant synthesizer, so that a speech model can be tried with no recording at hand."""

from functools import cache

import numpy as np

from vinotap_service.media.audio import RATE, Samples

PHRASE = "Hello, how are you?"

# At each time in milliseconds: the voice's level, the breath's, the pitch, and the first three formants in Hz.
_SCORE = (
    (0, 0, 0, 120, 550, 1700, 2500),
    (200, 0, 0, 120, 550, 1700, 2500),
    (230, 0, 1, 120, 550, 1700, 2500),  # h
    (290, 0, 1, 120, 550, 1700, 2500),
    (310, 1, 0, 125, 560, 1600, 2500),  # e
    (370, 1, 0, 122, 550, 1400, 2550),
    (400, 0.6, 0, 118, 350, 950, 2850),  # l
    (470, 0.6, 0, 130, 350, 950, 2850),
    (495, 1, 0, 145, 570, 1050, 2550),  # o
    (600, 1, 0, 130, 520, 950, 2400),
    (740, 0.7, 0, 95, 400, 780, 2300),
    (800, 0, 0, 90, 380, 760, 2300),
    (1000, 0, 0, 120, 720, 1500, 2500),
    (1030, 0, 1, 120, 720, 1500, 2500),  # h
    (1100, 0, 1, 120, 720, 1500, 2500),
    (1120, 1, 0, 125, 740, 1480, 2500),  # ow
    (1200, 1, 0, 125, 720, 1300, 2450),
    (1300, 0.7, 0, 120, 420, 800, 2300),
    (1380, 1, 0, 140, 700, 1120, 2400),  # a
    (1470, 1, 0, 145, 680, 1150, 2200),
    (1560, 0.8, 0, 125, 420, 1250, 1600),  # r
    (1650, 0.7, 0, 112, 260, 2100, 2900),  # y
    (1700, 0.8, 0, 108, 270, 2050, 2700),
    (1810, 0.9, 0, 98, 320, 1250, 2200),  # ou
    (1950, 0.6, 0, 85, 310, 880, 2200),
    (2020, 0, 0, 80, 310, 850, 2200),
    (2200, 0, 0, 80, 310, 850, 2200),
)
_UPPER_FORMANTS = 3400, 4300, 5300, 6300, 7300
_HARMONICS = 48
_BANDS = range(300, 5000, 50)  # of the noise that makes the breath, in Hz
_MILLISECOND = RATE // 1000


@cache
def sample_speech() -> Samples:
    """A sum of partials, each as loud as the vocal tract's resonances make it."""
    times, *columns = np.array(_SCORE).T
    voice, breath, pitch, *formants = (np.interp(np.arange(times[-1]), times, column) for column in columns)
    formants += [np.full_like(pitch, hertz) for hertz in _UPPER_FORMANTS]

    def resonance(hertz: np.ndarray | float) -> np.ndarray:
        gain = np.ones(len(pitch), np.complex128)
        for centre in formants:
            gain *= centre**2 / (centre**2 - hertz**2 + 1j * hertz * (60 + 0.03 * centre + 150 * breath))
        return gain.repeat(_MILLISECOND)

    turns = np.cumsum(pitch.repeat(_MILLISECOND)) / RATE
    voiced = sum((resonance(n * pitch) * np.exp(2j * np.pi * n * turns)).real / n for n in range(1, _HARMONICS))
    noise, hertz = np.fft.rfft(np.random.default_rng(0).normal(size=len(turns))), np.fft.rfftfreq(len(turns), 1 / RATE)
    breathed = sum(
        np.fft.irfft(noise * (abs(hertz - centre) < _BANDS.step / 2)) * abs(resonance(centre)) for centre in _BANDS
    )
    wave = voice.repeat(_MILLISECOND) * voiced + 0.15 * breath.repeat(_MILLISECOND) * breathed
    samples: Samples = (wave * 16_000 / abs(wave).max()).astype(np.int16)
    return samples
