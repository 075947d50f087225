"""The configured models: finds one by name, starts them, and makes room for one by unloading others."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from vinotap_service import resources
from vinotap_service.config.schema import Settings
from vinotap_service.errors import Reason, RequestError, StartupError, invalid, shutting_down
from vinotap_service.host.lifecycle import Changes, HostedModel, NoRoomError
from vinotap_service.host.loader import Loader
from vinotap_service.models.tasks import Task
from vinotap_service.resources import MIB
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.model import TaskModel

_BUILT_IN_SUFFIX = r"entropy|rank[0-9]{1,2}|latest"
_LONGEST_SUFFIX = 100
_IDENTIFY_SECONDS = 10


class Host:
    def __init__(self, settings: Settings, metrics: Metrics, loader: Loader) -> None:
        self.changes = Changes()
        self.models = [HostedModel(one, metrics, self.changes) for one in settings.models]
        self._by_name = {name: one for one in self.models for name in (one.name, *one.settings.aliases)}
        self._loader = loader
        self._metrics = metrics
        self._limit_mb = settings.operation.max_loaded_mb
        self.room = self._limit_mb * MIB if self._limit_mb else resources.available_memory()  # bytes, for all models
        self._measured: dict[HostedModel, int] = {}
        self._lives: list[asyncio.Task[None]] = []
        self._identifying: list[asyncio.Task[None]] = []

    async def find_for(self, task: Task, name: str, exact: bool) -> tuple[HostedModel, str]:
        """Like `find`, for a model that has the task or whose task cannot be known before it is loaded."""
        if self.find(name, exact, task)[0].card.task is not task and self._identifying:
            await asyncio.wait(self._identifying, timeout=_IDENTIFY_SECONDS)
        return self.find(name, exact, task)

    def require_task(self, model: HostedModel, task: Task) -> None:
        if model.card.task in (task, None):
            return
        if able := [one.name for one in self.models if one.card.task is task]:
            advice = f"These can: {', '.join(able)}."
        elif unknown := [one.name for one in self.models if one.card.task is None]:
            advice = f"No model that has been loaded can; not loaded yet: {', '.join(unknown)}."
        else:
            advice = "No model that is served here can."
        raise RequestError(Reason.UNSUPPORTED, f"The model {model.name} cannot {task.value}. {advice}", "model")

    def default_for(self, task: Task) -> HostedModel:
        """The first model, unless it is known to lack the task. Then the first that has it, or else may have it."""
        if self.models[0].card.task in (task, None):
            return self.models[0]
        return min(self.models, key=lambda one: (one.card.task is not task, one.card.task is not None))

    def find(self, name: str, exact: bool = False, task: Task | None = None) -> tuple[HostedModel, str]:
        """The model that a name asks for, and the name's suffix. Unless `exact`, a lone model takes any name."""
        default = self.default_for(task) if task else self.models[0]
        # The longest first, since a model's own name may hold a colon, as `org/model:Q4_K_M` does.
        for known in sorted(("", *self._by_name), key=len, reverse=True):
            model = self._by_name.get(known, default)
            if name.startswith(known) and (suffix := name.removeprefix(known)) == _suffix_of(suffix, model):
                return model, _cleaned(suffix, model)
        if len(self.models) == 1 and not exact and not self._means_an_adapter(name):
            return self.models[0], _cleaned(_suffix_of(name, self.models[0]), self.models[0])
        adapted = (f"{one.name}:{adapter}" for one in self.models for adapter in one.settings.adapters.adapter)
        message = f"There is no model {name[:100]!r}. These are served: {', '.join([*self._by_name, *adapted])}."
        raise RequestError(Reason.MODEL_NOT_FOUND, message, "model")

    def _means_an_adapter(self, name: str) -> bool:
        """For a lone model. A misspelled or misplaced adapter must not get the base model's reply."""
        adapters = self.models[0].settings.adapters.adapter
        unread = name.removesuffix(_suffix_of(name, self.models[0]))
        has_unknown_suffix = unread.startswith(tuple(f"{known}:" for known in ("", *self._by_name)))
        return bool(adapters) and (has_unknown_suffix or any(part in adapters for part in unread.split(":")))

    async def start(self) -> None:
        """Loads the models that load at start, one at a time, since a conversion can take most of the memory."""
        default = self.models[0]
        self._lives = [asyncio.create_task(one.run(self._open, one is default and one.starting)) for one in self.models]
        if lazy := [one for one in self.models if not one.starting]:
            self._identifying = [asyncio.create_task(self._identify(lazy))]
        for model in [one for one in self.models if one.starting]:
            with suppress(RequestError):
                async with model.lease(nullcontext()):
                    continue
            if model is default:
                raise StartupError(f"{model.failure}.")

    async def stop(self) -> None:
        """Ends every request with an error, so that no reply looks complete that is not."""
        for model in self.models:
            model.answer_waiting(shutting_down)
        for life in (lives := self._lives + self._identifying):
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    async def _identify(self, models: list[HostedModel]) -> None:
        """Learns the tasks of the models that load on demand, so that a request can find one by its task."""
        for model in models:
            with suppress(StartupError, RequestError):  # loading it reports the cause
                task = await self._loader.identify(model.settings)
                model.card = replace(model.card, task=model.card.task or task)

    @asynccontextmanager
    async def _open(self, model: HostedModel) -> AsyncIterator[TaskModel]:
        report = partial(setattr, model, "activity")
        files = await self._loader.fetch(model.settings, report)
        model.card = replace(model.card, task=files.task)
        if self._limit_mb and files.weight_bytes > self.room:
            size = f"{files.weight_bytes // MIB} MiB of weights"
            raise StartupError(f"{model.name} has {size}, and --max-loaded-mb is {self._limit_mb}; raise it.")
        await self._make_room(model, self._measured.get(model) or files.estimated_bytes(model.settings.options))
        async with self._loader.open(model.settings, files, self._metrics, report) as served:
            # The KV cache takes its pages only as it fills.
            cache_bytes = served.facts.cache_bytes
            self._measured[model] = model.footprint = resources.resident_bytes(served.engine.pid) + cache_bytes
            yield served

    async def _make_room(self, newcomer: HostedModel, needed: int) -> None:
        """Unloads idle models, the least recently used first. While all are in use, it waits for one to be idle."""
        while (loaded := [one for one in self.models if one.footprint]) and not self._fits(needed, loaded):
            if newcomer.starting or not newcomer.waiting:  # a retry that nobody waits for evicts nothing
                raise NoRoomError
            newcomer.activity = "Waiting for another model to be idle (--max-loaded-mb)"
            if idle := [one for one in loaded if one.served and not one.requests]:
                await min(idle, key=lambda one: one.last_used).unload()
            else:
                await self.changes.next()
        newcomer.footprint = needed

    def _fits(self, needed: int, loaded: list[HostedModel]) -> bool:
        # Other processes, such as replicas, may have taken memory that was free at start.
        is_free = self._limit_mb is not None or needed <= resources.available_memory()
        return is_free and sum(one.footprint for one in loaded) + needed <= self.room


def _suffix_of(name: str, model: HostedModel) -> str:
    """The longest end of `name` that consists of this model's suffixes."""
    one = "|".join([_BUILT_IN_SUFFIX, *map(re.escape, model.settings.adapters.adapter)])
    found = re.search(rf"(?::(?:{one}))+\Z", name[-_LONGEST_SUFFIX:])
    return found[0] if found else ""


def _cleaned(suffix: str, model: HostedModel) -> str:
    parts = [part for part in suffix.split(":")[1:] if part != "latest"]
    if len(model.settings.adapters.adapter.keys() & parts) > 1:
        raise invalid("model", "names more than one adapter, and a request can have only one")
    return "".join(f":{part}" for part in parts)
