"""vinotap and its peers behind one call: replies of a set length to prompts of token ids."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import vinotap
from tests.benchmarks.load import stream_together
from tests.support.models import checkpoint
from tests.support.needs import ROOT
from tests.support.servers import environment, run_vinotap
from vinotap.v1.generation_pb2 import GenerateRequest

FOLDER = ROOT / ".tools/bench"

_SCRIPTS = Path(__file__).with_name("peers")
_PEERS = ROOT / ".tools/peers"


@dataclass
class Run:
    first: float  # seconds to the first token
    total: float
    tokens: int


def prepared(model, *flags):
    result = run_vinotap("prepare", model, *flags)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def short_name(model):
    return model.rpartition("/")[2].removesuffix("-Instruct")


def peer_command(script, *arguments, isa="native"):
    """The arguments of `Popen` for a script in peers/, with llama.cpp's build for an instruction set."""
    python = sys.executable if script == "run_optimum" else _PEERS / "bin/python"
    changes = {"CI": "true", "LLAMA_CPP_LIB_PATH": _PEERS / isa / "bin"}
    return {"args": [python, _SCRIPTS / f"{script}.py", *arguments], "env": environment(**changes), "text": True}


def output_of(**command):
    result = subprocess.run(**command, capture_output=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def gguf(model, kind):
    target = FOLDER / f"{model.replace('/', '--')}-{kind}.gguf"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        output_of(**peer_command("write_gguf", checkpoint(model), target, kind))
    return target


class Gateway:
    def __init__(self, server):
        self.server = server.ready()

    @property
    def instructions(self):
        """The server's own words for its weights and kernels."""
        return re.search(r"Loaded \S+ \((.*), a context of", self.server.log)[1]

    def run(self, prompts, new_tokens, **sampling):
        bodies = [{"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, **sampling} for prompt in prompts]
        seconds, results = stream_together(self.server, bodies)
        first = min((result.arrivals[0] for result in results if result.arrivals), default=seconds)  # some have no text
        return Run(first, seconds, sum(result.usage["completion_tokens"] for result in results))


class Using:
    """A contender with options for all of its runs."""

    def __init__(self, contender, **options):
        self.run = partial(contender.run, **options)


class Grpc:
    def __init__(self, server):
        self._server = server.ready()

    def run(self, prompts, new_tokens):
        return asyncio.run(self._run(prompts, new_tokens))

    async def _run(self, prompts, new_tokens):
        async def one(prompt):
            options = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
            async for event in client.generate(GenerateRequest(prompts=[{"tokens": {"ids": prompt}}], **options)):
                if event.text and not firsts:
                    firsts.append(time.perf_counter())
            return event.completion_tokens

        async with vinotap.AsyncClient(self._server.target) as client:
            await client.status()
            firsts, start = [], time.perf_counter()
            counts = await asyncio.gather(*map(one, prompts))
            return Run(firsts[0] - start, time.perf_counter() - start, sum(counts))


class Script:
    """A process that greets with a line of JSON, and then answers each line with one."""

    def __init__(self, **command):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self.greeting = self._answer()

    def ask(self, **work):
        print(json.dumps(work), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, self._log.seek(0) or self._log.read()[-2000:]
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()
        self._log.close()


class Peer(Script):
    """A script in peers/, which times itself."""

    def __init__(self, name, *models, isa="native"):
        super().__init__(**peer_command(f"run_{name}", *models, isa=isa))
        self.instructions = self.greeting["instructions"]

    def run(self, prompts, new_tokens, **options):
        return Run(**self.ask(prompts=prompts, new_tokens=new_tokens, **options))
