"""The `llama-bench` of llama.cpp or of any fork, as a contender. It has one stream, and picks its own tokens."""

import json
import re
import shlex
import subprocess
from functools import cache

import psutil

from tests.benchmarks.contenders import Run, output_of

# The widest instruction of each set that matrix kernels use, as objdump prints it.
_MARKS = {"AVX2": "vpmaddubsw.*ymm", "VNNI": "vpdpbusd", "AVX512": "zmm", "AVX512_VNNI": "vpdpbusd.*zmm"}


class LlamaBench:
    def __init__(self, command, gguf_file):
        """`command` is the program's path, and any arguments."""
        self._program, *arguments = shlex.split(command)
        threads = [] if {"-t", "--threads"} & set(arguments) else ["-t", len(psutil.Process().cpu_affinity())]
        self._command = [self._program, *arguments, *threads, "-m", gguf_file, "-o", "json"]
        self._has_depth = (
            "--n-depth" in subprocess.run([self._program, "--help"], capture_output=True, text=True).stdout
        )

    @property
    def instructions(self):
        return _compiled_with(self._program)

    def run(self, prompts, new_tokens):
        """Times the prompt if one token is wanted, and otherwise only the tokens after the first."""
        (length,), steps = map(len, prompts), new_tokens - 1
        if not steps:
            seconds = self._time("-p", length, "-n", 0, "-r", 2)  # the first run pages in its buffers
            return Run(seconds, seconds, 1)
        after_prompt = ("-d", length, "-n", steps) if self._has_depth else ("-gp", f"{length},{steps}", "-n", 0)
        return Run(0, self._time("-p", 0, *after_prompt, "-r", 1), new_tokens)

    def _time(self, *test):
        output = output_of(args=[*map(str, (*self._command, *test))], text=True)
        (result,) = json.loads(output[output.index("[\n") :])  # a fork may print remarks first
        return result["samples_ns"][-1] / 1e9


@cache
def _compiled_with(program):
    """It does not say, so this looks at its machine code, and that of its ggml libraries."""
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    files = [program, *re.findall(r"libggml\S* => (/\S+)", linked)]
    code = output_of(args=["objdump", "--disassemble", "--no-show-raw-insn", *files], text=True)
    return " ".join(name for name, mark in _MARKS.items() if re.search(mark, code))
