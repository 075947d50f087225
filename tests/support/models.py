"""The models that tests use, and ways to run them in this process."""

import asyncio
import os
import shlex
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download

from tests.support.servers import CACHE_DIR
from vinotap_service.budgets.costs import CostModel
from vinotap_service.config.schema import Limits, ModelOptions, ModelSettings, Serving
from vinotap_service.engine.core import Engine
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.job import Failed
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.keys import Keys
from vinotap_service.media.addresses import AddressPolicy
from vinotap_service.media.fetching import Fetcher
from vinotap_service.models.loading import load_model
from vinotap_service.models.runtime.kernels.build import best_instruction_set, build
from vinotap_service.models.runtime.kernels.library import Library
from vinotap_service.models.store.files import ModelFiles, read_tokenizer
from vinotap_service.models.store.folder import SMALL_FILES
from vinotap_service.processes.helpers import Helpers
from vinotap_service.tasks.accounts import Accounts
from vinotap_service.tasks.generate.fit import fit
from vinotap_service.tasks.generate.prepare import prepare
from vinotap_service.tasks.generate.resolve import resolve
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.model import Caller, Lease, ModelParts, ServedModel
from vinotap_service.tasks.processor import Processor
from vinotap_service.worker import generation as worker

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2_MODEL = "distilbert/distilgpt2"

VISION_FLAGS = ("--allow-image-host", "127.0.0.1")
# A cache of 22 blocks, and every limit set low.
CRAMPED_FLAGS = shlex.split(
    "--kv-cache-mb 16 --max-requests 4 --max-request-mb 1 --max-messages 5 --max-json-depth 8 --max-n 4 "
    "--max-stop-strings 2 --max-prompts 9 --max-tools 1 --max-tokenize-tokens 100 --step-tokens 32 "
    "--keep-alive 0.05 --max-buffered-mb 1 "
    "--temperature 0 --model-name cramped --cors-origin https://app.example --cors-origin null"
)

# Test workers share the cores.
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
THREADS = max(1, os.cpu_count() // _WORKERS) if _WORKERS else None

# English that every Python has: its own reference manual.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions", "types")).split())


def checkpoint(model):
    return Path(snapshot_download(model, allow_patterns=[*SMALL_FILES, "model.safetensors"], ignore_patterns="*/*"))


def load(model, **options):
    return load_model(ModelOptions(str(model), **{"cache_dir": CACHE_DIR, "threads": THREADS, **options}))


def native_kernels():
    if not (instructions := best_instruction_set()):
        pytest.skip("The native kernels need an x86 CPU with AVX2.")
    return Library(build(instructions, CACHE_DIR, print), instructions.name)


class Stages:
    """The stages before `run`, and an engine to run their jobs by hand. No process is started."""

    def __init__(self, loaded, step_tokens=256, **groups):
        async def expand(pixels):
            return loaded.runner.expand(pixels)

        settings = ModelSettings("test", serving=Serving(step_tokens=step_tokens), **groups)
        files = ModelFiles(loaded.folder, read_tokenizer(loaded.folder, CACHE_DIR))
        self.processor = Processor(files, loaded.facts, settings, Limits(), Helpers(), expand)
        client = SimpleNamespace(costs=CostModel())
        fetcher = Fetcher(AddressPolicy(), Limits())
        parts = ModelParts(settings, Limits(), files, loaded.facts, Helpers(), client, new_metrics())
        self.model = ServedModel(parts, self.processor, fetcher)
        self.card = self.model.card
        self.engine = worker.new_engine(loaded, settings.serving)

    def fit(self, request):
        async def stages():
            async with resolve(request, Lease(self.model), Caller()) as resolved:
                return await fit(resolved, await prepare(resolved, self.model), self.model)

        return asyncio.run(stages())

    def job(self, request):
        return self.fit(request).jobs[0]

    def guide(self, job):
        if guidance := job.guidance:
            matcher = self.processor.grammars.build().matcher(guidance.grammar) if guidance.grammar else None
            return Guide(matcher, guidance.thought, self.processor.vocabulary.token_bytes, job.end_tokens)
        return None


def new_metrics():
    return Metrics(dict, Accounts(Keys(), Limits()))


def new_engine(runner, costs=None, draft=None, **budget):
    return Engine(runner, SchedulerConfig(**budget), 2**26, costs, draft)


def run_jobs(engine, *jobs, guide=lambda job: None):
    """Runs jobs together to their end, and returns each one's updates."""
    updates = {job: [] for job in jobs}
    for job in jobs:
        engine.submit(job, guide(job))
    while not engine.idle:
        for job, update in engine.step():
            if isinstance(update, Failed):
                raise update.cause
            updates[job].append(update)
    return list(updates.values())


def only(kind, updates):
    return [update for update in updates if isinstance(update, kind)]
