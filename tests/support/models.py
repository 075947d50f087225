"""The models that tests use, and ways to run them in this process."""

import os
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from tests.support.servers import CACHE_DIR
from vinotap_service.engine.core import Engine
from vinotap_service.engine.job import Failed
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.models.loading import load_model
from vinotap_service.models.options import ModelOptions
from vinotap_service.models.store.folder import SMALL_FILES
from vinotap_service.serving.model import ServedModel, ServingOptions

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2_MODEL = "distilbert/distilgpt2"

# Test workers share the cores.
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
THREADS = max(1, os.cpu_count() // _WORKERS) if _WORKERS else None

# English that every Python has: its own reference manual.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions", "types")).split())


def checkpoint(model):
    return Path(snapshot_download(model, allow_patterns=[*SMALL_FILES, "model.safetensors"], ignore_patterns="*/*"))


def load(model, **options):
    loaded = load_model(ModelOptions(str(model), **{"cache_dir": CACHE_DIR, "threads": THREADS, **options}))
    assert loaded.folder.tokenizer is not None  # the service loads it beside the worker
    return loaded


def served(loaded, **options):
    return ServedModel(loaded, ServingOptions("test", **options))


def new_engine(runner, costs=None, **budget):
    return Engine(runner, SchedulerConfig(**budget), 2**26, costs)


def run_jobs(engine, *jobs):
    """Runs jobs together to their end, and returns each one's updates."""
    updates = {job: [] for job in jobs}
    for job in jobs:
        engine.submit(job)
    while not engine.idle:
        for job, update in engine.step():
            if isinstance(update, Failed):
                raise update.cause
            updates[job].append(update)
    return list(updates.values())


def only(kind, updates):
    return [update for update in updates if isinstance(update, kind)]
