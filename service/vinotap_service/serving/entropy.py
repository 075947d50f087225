"""The options of future-entropy sampling: from the request, else the operator's flags."""

from dataclasses import dataclass, fields

from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.serving.options import require_range

DEFAULT_MIN_P = 0.05  # without it, broken words win

_RANGES = {
    "alpha": (-1, 1),
    "period": (1, 10**9),
    "amplitude": (0, 100),
    "offset": (-1, 1),
    "phase": (-(10**6), 10**6),
    "candidates": (1, 64),
    "top_n": (2, 1000),
    "confidence_threshold": (0, 1),
}
_WAVE = ("period", "amplitude", "offset", "phase")
_WILD_PEAK, _WILD_ALPHA = 0.5, 0.7


@dataclass(frozen=True, slots=True)
class EntropyOptions:
    """None leaves a value to the next layer."""

    alpha: float | None = None
    wave: bool = False  # overrides the operator's fixed alpha
    period: float | None = None
    amplitude: float | None = None
    offset: float | None = None
    phase: float | None = None
    candidates: int | None = None
    top_n: int | None = None
    confidence_threshold: float | None = None
    trace: bool = False

    def check(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                require_range(f"future_entropy.{'wave.' * (name in _WAVE)}{name}", value, low, high)

    def rule(self, defaults: "EntropyOptions") -> LookaheadParams:
        names = [one.name for one in fields(LookaheadParams)]
        given = {
            name: value for layer in (defaults, self) for name in names if (value := getattr(layer, name)) is not None
        }
        alpha = defaults.alpha if self.alpha is None and not self.wave else self.alpha
        return LookaheadParams(**given if alpha is None else given | {"amplitude": 0, "offset": alpha})


def warnings_about(rule: LookaheadParams) -> tuple[str, ...]:
    peak = round(rule.offset + rule.amplitude, 9)
    is_wild = peak > _WILD_PEAK if rule.amplitude else peak >= _WILD_ALPHA
    return (f"future_entropy reaches an alpha of {min(peak, 1):g}, where text tends to fall apart.",) if is_wild else ()
