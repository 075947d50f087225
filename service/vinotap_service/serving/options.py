"""The sampling options that have defaults: from the request, else the operator's flags, else the model."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import RequestError, invalid

log = logging.getLogger(__name__)

_RANGES = {
    "max_tokens": (0, math.inf),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    """None leaves a value to the next layer."""

    max_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def check(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                require_range(name, value, low, high)

    def over(self, lower: "SamplingOptions") -> "SamplingOptions":
        """These options, with the gaps filled from `lower`."""
        merged = {**lower._given(), **self._given()}
        # Both options can say "greedy". A layer that asks for sampling by either must not be overruled by the other.
        if self.temperature is not None and self.do_sample is None:
            merged.pop("do_sample", None)
        if self.do_sample and self.temperature is None and lower.temperature == 0:
            del merged["temperature"]
        return SamplingOptions(**merged)

    def to_sampling(self, logit_bias: Mapping[int, float], seed: int | None) -> Sampling:
        given = self._given()
        given.pop("max_tokens", None)
        if not given.pop("do_sample", True):
            given["temperature"] = 0
        return Sampling(**given, logit_bias=logit_bias, seed=seed)

    def _given(self) -> dict[str, Any]:
        return {name: value for name in OPTION_NAMES if (value := getattr(self, name)) is not None}


OPTION_NAMES = tuple(option.name for option in fields(SamplingOptions))


def from_generation_config(config: Mapping[str, Any]) -> SamplingOptions:
    usable: dict[str, Any] = {}
    for name in OPTION_NAMES:
        key = "max_new_tokens" if name == "max_tokens" else name
        try:
            if key in config:
                SamplingOptions(**{name: config[key]}).check()
                usable[name] = int(config[key]) if name in ("max_tokens", "top_k") else config[key]
        except (RequestError, TypeError, ValueError):
            log.warning("Ignoring %s = %r in the model's generation config: it is out of range", key, config[key])
    return SamplingOptions(**usable)


def require_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # which also refuses NaN
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise invalid(name, f"must be {bounds}, not {value}")
