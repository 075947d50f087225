"""The C++ kernels, for every instruction set that this CPU has."""

import os
import subprocess
import sys

import pytest

from tests.kernels import properties
from tests.support.needs import ROOT
from tests.support.servers import CACHE_DIR
from vinotap_service.models.runtime.kernels.build import INSTRUCTION_SETS, InstructionSet, build, cpu_features
from vinotap_service.models.runtime.kernels.library import Library

STRICT = ("-Wall", "-Wextra", "-Werror")
ALL = list(INSTRUCTION_SETS.values())
if "avx_vnni" not in cpu_features():  # AVX-512 has the same 256-bit instructions in another encoding
    ALL.append(InstructionSet("avx_vnni_imitated", 256, INSTRUCTION_SETS["AVX512_CORE_VNNI"].features))
PRESENT = [one for one in ALL if cpu_features().issuperset(one.features)]


def each(instruction_sets):
    return pytest.mark.parametrize("instructions", instruction_sets, ids=lambda one: one.name)


@pytest.mark.slow
@each(ALL if PRESENT else [])
def test_it_builds_without_warnings(instructions):
    assert build(instructions, CACHE_DIR, print, STRICT).stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("holds", properties.PROPERTIES, ids=lambda one: one.__name__)
@each(PRESENT)
def test_a_kernel_matches_its_reference(instructions, holds):
    properties.check(Library(build(instructions, CACHE_DIR, print, STRICT), instructions.name), holds)


@pytest.mark.slow
@each(PRESENT)
def test_it_runs_clean_under_address_sanitizer(instructions):
    library = build(instructions, CACHE_DIR, print, ("-O1", "-fsanitize=address"))
    names = "libasan.so", "libstdc++.so"
    preloaded = [subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip() for name in names]
    variables = {**os.environ, "LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}  # Python leaks
    command = [sys.executable, "-m", "tests.kernels.properties", library]
    result = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert b"__asan_report_load" in library.read_bytes()
    assert (result.returncode, result.stdout) == (0, f"{len(properties.PROPERTIES)} properties hold\n"), result.stderr
