"""Layers the sampling options: the request's, over the operator's, over the model's own."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from vinotap_service.config.schema import EntropyOptions, SamplingOptions
from vinotap_service.config.values import InvalidValueError, validate
from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.engine.sampling import Sampling

log = logging.getLogger(__name__)

# One unlikely token spoils a call, and agent frameworks send no temperature.
_WITH_TOOLS = SamplingOptions(temperature=0.2)


def given(options: SamplingOptions | EntropyOptions) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def layered(upper: SamplingOptions, lower: SamplingOptions) -> SamplingOptions:
    merged = given(lower) | given(upper)
    # Both options can say "greedy". A layer that asks for sampling by either must not be overruled by the other.
    if upper.temperature is not None and upper.do_sample is None:
        merged.pop("do_sample", None)
    if upper.do_sample and upper.temperature is None and lower.temperature == 0:
        del merged["temperature"]
    return SamplingOptions(**merged)


def for_request(asked: SamplingOptions, defaults: SamplingOptions, has_tools: bool) -> SamplingOptions:
    options = layered(asked, defaults)
    return layered(options, _WITH_TOOLS) if has_tools else options


def to_sampling(options: SamplingOptions, logit_bias: Mapping[int, float], seed: int | None) -> Sampling:
    values = given(options)
    values.pop("max_tokens", None)
    if not values.pop("do_sample", True):
        values["temperature"] = 0
    return Sampling(**values, logit_bias=logit_bias, seed=seed)


def from_generation_config(config: Mapping[str, Any]) -> SamplingOptions:
    usable: dict[str, Any] = {}
    for option in fields(SamplingOptions):
        if (key := option.name.replace("max_tokens", "max_new_tokens")) in config:
            try:
                usable |= given(validate(SamplingOptions, {option.name: config[key]}))
            except InvalidValueError:
                log.warning("Ignoring %s = %r in the model's generation config: it is out of range", key, config[key])
    return SamplingOptions(**usable)


def to_lookahead(asked: EntropyOptions, defaults: EntropyOptions) -> LookaheadParams:
    values = given(defaults) | given(asked)
    alpha = defaults.alpha if asked.alpha is None and not asked.wave else asked.alpha
    values = {one.name: values[one.name] for one in fields(LookaheadParams) if one.name in values}
    return LookaheadParams(**values if alpha is None else values | {"amplitude": 0, "offset": alpha})
