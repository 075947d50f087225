"""`vinotap check`: proves a model on this machine, with the settings that it would be served with."""

import asyncio
from dataclasses import replace

from vinotap_service.cli.service import new_service
from vinotap_service.cli.trials import Trial, embedding, generation, reranking, speech
from vinotap_service.config.schema import Settings
from vinotap_service.errors import gist
from vinotap_service.host.service import Service
from vinotap_service.models.tasks import Task
from vinotap_service.resources import MIB, resident_bytes

_TASKS = {Task.GENERATE: generation, Task.EMBED: embedding, Task.RERANK: reranking, Task.TRANSCRIBE: speech}


def check(settings: Settings) -> int:
    """Each model in turn, alone."""
    loop = asyncio.new_event_loop()
    return max([loop.run_until_complete(_check(replace(settings, models=(model,)))) for model in settings.models])


async def _check(settings: Settings) -> int:
    service = new_service(settings)
    await service.start()
    card = service.host.models[0].card
    print(f"{card.id}: {card.family}, {card.parameters / 1e6:,.0f}M parameters in {card.weights}, {card.engine} engine")
    print(f"on {card.device} in {card.precision}, with a context of {card.context_length} tokens\n")
    task = _TASKS[card.task or Task.GENERATE]
    passes = [await _try(name, trial, service) for name, trial in task.trials(card).items()]
    print(f"\nspeed      {await task.speed(service)}")
    print(f"memory     {resident_bytes() // MIB} MiB resident")
    await service.stop()
    return int(not all(passes))


async def _try(name: str, trial: Trial | None, service: Service) -> bool:
    try:
        passed, line = await trial(service) if trial else (True, "the model lacks it")
    except Exception as error:  # the other trials still have something to tell
        passed, line = False, gist(error)
    print(f"{name:<10} {'skipped' if not trial else 'passed' if passed else 'FAILED':<8} {line}", flush=True)
    return passed
