"""Keeps unwanted libraries out of a process. A None in sys.modules makes an import fail, and their users cope."""

import os
import sys


def forbid_usage_statistics() -> None:
    """OpenVINO and NNCF report usage through openvino_telemetry, and fall back to a stub without it."""
    _forbid("openvino_telemetry")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def forbid_torch() -> None:
    """transformers imports torch if it can, which costs 900 MB and ten seconds that serving does not need."""
    _forbid("torch", "torchvision")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing


def _forbid(*modules: str) -> None:
    for name in modules:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
