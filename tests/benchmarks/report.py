"""Prints medians with their spread, and keeps every run for the JSON file."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

_sections = {}


def hardware():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8") if f" {flag}" in info]
    cores = f"{psutil.cpu_count()} cores ({', '.join(features)})"
    return f"{name[1] if name else platform.processor()}, {cores}, OpenVINO {version('openvino')}"


def section(title):
    print(title, flush=True)
    _sections[title] = {}


def show(label, values, unit=""):
    print(f"  {label:<52} {median(values):>9.5g} {unit:<9} ({min(values):.5g} to {max(values):.5g})", flush=True)
    next(reversed(_sections.values()))[label] = {"median": median(values), "unit": unit, "runs": list(values)}


def note(label, text):
    print(f"  {label:<52} {text}", flush=True)
    next(reversed(_sections.values()))[label] = {"text": text}


def show_ratio(label, numerators, denominators):
    """Pairs the runs of each round, so that the machine's drift cancels."""
    show(label, [above / below for above, below in zip(numerators, denominators, strict=True)], "times")


def save(path):
    """Sections that this run did not measure stay as they are."""
    sections = (json.loads(path.read_text())["sections"] if path.exists() else {}) | _sections
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware(), "sections": sections}, indent=1))
    return sections
