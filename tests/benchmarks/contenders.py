"""vinotap and its peers behind one call: greedy replies of a set length to prompts of token ids."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import vinotap
from tests.benchmarks.load import stream_together
from tests.support.needs import ROOT
from tests.support.servers import environment, run_vinotap
from vinotap.v1.generation_pb2 import GenerateRequest

FOLDER = ROOT / ".tools/bench"

_SCRIPTS = Path(__file__).with_name("peers")
_PEERS_PYTHON = ROOT / ".tools/peers/bin/python"


@dataclass
class Run:
    first: float  # seconds to the first token
    total: float
    tokens: int


def prepared(model, *flags):
    result = run_vinotap("prepare", model, *flags)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def gguf(checkpoint, name, kind):
    target = FOLDER / f"{name}-{kind}.gguf"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run([_PEERS_PYTHON, _SCRIPTS / "write_gguf.py", checkpoint, target, kind], capture_output=True)
    assert target.exists(), "llama.cpp could not quantize the model; `make bench` installs it"
    return target


class Gateway:
    def __init__(self, server):
        self._server = server.ready()

    def run(self, prompts, new_tokens):
        bodies = [{"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True} for prompt in prompts]
        seconds, results = stream_together(self._server, bodies)
        first = min(result.arrivals[0] for result in results)
        return Run(first, seconds, sum(result.usage["completion_tokens"] for result in results))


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


class Peer:
    """A script in peers/, which times itself."""

    def __init__(self, name, model):
        command = [sys.executable if name == "optimum" else _PEERS_PYTHON, _SCRIPTS / f"run_{name}.py", model]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, text=True, env=environment(CI="true"), **pipes)
        self._answer()

    def run(self, prompts, new_tokens):
        print(json.dumps({"prompts": prompts, "new_tokens": new_tokens}), file=self._process.stdin, flush=True)
        return Run(**self._answer())

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, self._log.seek(0) or self._log.read()[-2000:]
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()
        self._log.close()
