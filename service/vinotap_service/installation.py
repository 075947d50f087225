"""Which distribution is installed, and what to install for a feature that the light one leaves out."""

import re
import shlex
from contextlib import suppress
from functools import cache
from importlib.metadata import Distribution, PackageNotFoundError, distribution

COMPLETE, LIGHT = "vinotap", "vinotap-runtime"
EXTRAS = {  # as in runtime/pyproject.toml
    "convert": ("optimum-intel", "nncf", "accelerate", "gguf"),
    "audio": ("av",),
    "heif": ("pillow-heif",),
}


def version() -> str:
    return _own().version


@cache
def has_extra(extra: str) -> bool:
    """Imports nothing, so it also works in a process that forbids torch."""
    return all(map(_find, EXTRAS[extra]))


def advice(extra: str) -> str:
    """Spells out the extra's packages: vinotap is not on PyPI, where its name could find someone else's code."""
    declared = (line.partition(";")[0].strip() for line in _own().requires or ())
    wanted = [line for line in declared if re.split(r"[^\w.-]", line)[0] in EXTRAS[extra]]
    return f"the extra `{extra}` of {LIGHT} (pip install {shlex.join(wanted)})"


def _own() -> Distribution:
    return _find(COMPLETE) or distribution(LIGHT)


def _find(name: str) -> Distribution | None:
    with suppress(PackageNotFoundError):
        return distribution(name)
    return None
