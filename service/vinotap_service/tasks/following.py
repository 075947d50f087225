"""Follows one job of a task other than generation through its model's worker."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from vinotap_service.engine.job import BaseJob, Failed, Finished, Output, Started
from vinotap_service.errors import making_progress
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import TaskModel
from vinotap_service.worker.client import Inbox


async def follow(job: BaseJob, model: TaskModel, meter: Meter, prompt_tokens: int = 0) -> AsyncGenerator[Any, None]:
    """Yields the value of each Output. Closing it stops the work."""
    inbox: Inbox = asyncio.Queue()
    meter.queued()
    model.engine.submit(job, inbox)
    try:
        while True:
            if inbox.empty():
                model.engine.resume(job)
            async with making_progress(model.limits.progress_timeout):
                _, update = await inbox.get()
            match update:
                case Started():
                    meter.started(update, prompt_tokens)
                case Output(value):
                    yield value
                case Failed(cause):
                    raise cause
                case Finished():
                    return
    finally:
        model.engine.withdraw(job)
