"""Improves the data-free int4 weights of a converted model with GPTQ, on its IR and in the same format."""

from vinotap_service.config.schema import ModelOptions
from vinotap_service.textfiles import read_text

RECORD = ".gptq"  # in a cache entry whose weights were calibrated


def wants_gptq(options: ModelOptions) -> bool:
    return options.weights == "int4" and options.int4_method != "rtn"


def calibration_text(options: ModelOptions) -> str | None:
    return read_text(options.calibration, "--calibration") if options.calibration else None
