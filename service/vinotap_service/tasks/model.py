"""A loaded model as tasks see it, and the caller whom they serve."""

import hashlib
import logging
import time
from collections import deque
from dataclasses import dataclass, field, replace

from vinotap_service.budgets.controller import Controller
from vinotap_service.config.schema import Limits, ModelSettings
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.media.fetching import Fetcher
from vinotap_service.models.capabilities import Capability, ModelFacts
from vinotap_service.models.store.files import ModelFiles
from vinotap_service.models.tasks import Task
from vinotap_service.models.variants import FULL_RANK
from vinotap_service.processes.helpers import Helpers
from vinotap_service.tasks.generate.defaults import from_generation_config, layered
from vinotap_service.tasks.metrics import Metrics
from vinotap_service.tasks.processor import Processor
from vinotap_service.worker.client import EngineClient

log = logging.getLogger(__name__)

_LACKS = {
    Capability.GENERATE: "This model does not generate text.",
    Capability.LOOKAHEAD: "This model runs on the fallback engine, which cannot look ahead.",
    Capability.SCORE_PROMPT: "This model runs on the fallback engine, which cannot score a prompt.",
    Capability.IMAGES: "{field} is a picture, but this model takes only text.",
    Capability.CHAT: "This model has no chat template. Send a raw prompt, or use /v1/completions.",
    Capability.INFILL: "This model has no tokens for filling in the middle; leave out {field}.",
    Capability.THINKING: "This model's chat template has no thinking; leave out {field}.",
}


@dataclass(slots=True)
class Caller:
    tenant: str = ""
    request_id: str = ""
    operator: bool = False  # may load and unload models by hand
    exact_model: bool = False  # wants no other model than the one that it names
    is_admitted: bool = False  # for an earlier part of the same request, such as a chat's recordings
    model: str = ""  # the one that it got, for the metrics
    facts: dict[str, float] = field(default_factory=dict)  # for the log and the trace: figures, never what was said


@dataclass(frozen=True, slots=True)
class ModelCard:
    """Mirrors Model in status.proto."""

    id: str
    family: str = ""
    context_length: int = 0
    vision: bool = False
    weights: str = ""
    device: str = ""
    precision: str = ""
    created: int = 0
    thinking: bool = False
    tools: bool = False
    engine: str = ""
    parameters: int = 0
    size_bytes: int = 0
    digest: str = ""
    chat_template: str = ""
    infill: bool = False
    license: str = ""
    task: Task | None = None  # None until its files have been read
    dimensions: int = 0


@dataclass(frozen=True, slots=True)
class ModelParts:
    """What the host gives each task's model."""

    settings: ModelSettings
    limits: Limits
    files: ModelFiles
    facts: ModelFacts
    helpers: Helpers
    engine: EngineClient
    metrics: Metrics


class TaskModel:
    """What the models of all tasks have. It is made off the event loop."""

    def __init__(self, parts: ModelParts) -> None:
        self.settings, self.limits, self.facts = parts.settings, parts.limits, parts.facts
        self.engine, self.metrics = parts.engine, parts.metrics
        self.loaded_at = time.monotonic()
        same = "context_length", "weights", "device", "precision", "engine", "parameters", "size_bytes", "dimensions"
        self.card = ModelCard(
            id=parts.settings.name,
            family=parts.files.folder.model_type,
            created=int(time.time()),
            license=parts.files.folder.license,
            task=parts.files.task,
            digest=parts.facts.digest,
            **{name: getattr(parts.facts, name) for name in same},
        )

    async def warm_up(self) -> None:
        """Spares the first request the start of a helper."""

    def close(self) -> None:
        """Lets the helpers drop what they keep for it."""

    def require_tokens(self, field: str, tokens: list[int]) -> None:
        size = self.facts.vocabulary_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise invalid(field, f"holds the token {token}, but this model's are 0 to {size - 1}")


class ServedModel(TaskModel):
    """A model that generates text."""

    def __init__(self, parts: ModelParts, processor: Processor, fetcher: Fetcher) -> None:
        super().__init__(parts)
        settings, files, facts = parts.settings, parts.files, parts.facts
        self.processor, self.fetcher, self.rank_figures = processor, fetcher, files.rank_figures
        self.sampling = layered(settings.sampling, from_generation_config(files.folder.generation_config))
        template = processor.template
        by_tokenizer = {Capability.CHAT: bool(template), Capability.THINKING: bool(template and template.can_think)}
        by_tokenizer[Capability.INFILL] = bool(processor.infill)
        self.capabilities = facts.capabilities | {capability for capability, has in by_tokenizer.items() if has}
        if settings.chat.enable_thinking and not self.can(Capability.THINKING):
            log.warning("--enable-thinking has no effect: the chat template of %s has no thinking", settings.name)
        self.ranks = [FULL_RANK, *settings.ranks.ranks]
        self.controller = Controller([rank for rank in self.ranks if rank >= settings.ranks.min_rank])
        self.answer_lengths = deque([128], maxlen=100)  # of recent replies that ended by themselves, without thoughts
        self._worked, self._demand = self.engine.costs.work_seconds, 0.0
        source = template.source if template else ""
        self.card = replace(
            self.card,
            vision=self.can(Capability.IMAGES),
            thinking=self.can(Capability.THINKING),
            tools=self.can(Capability.CHAT),
            chat_template=source,
            infill=self.can(Capability.INFILL),
            digest=hashlib.sha256(repr((facts.digest, source)).encode()).hexdigest(),
        )

    async def warm_up(self) -> None:
        await self.processor.warm_up()

    def close(self) -> None:
        self.processor.close()

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def require(self, capability: Capability, field: str) -> None:
        if not self.can(capability):
            raise RequestError(Reason.UNSUPPORTED, _LACKS[capability].format(field=field), field)

    def adjust_rank(self, pressure: float, seconds: float) -> None:
        """Call it every `seconds`."""
        before, self._worked = self._worked, self.engine.costs.work_seconds
        self._demand += 0.1 * ((self._worked - before) / seconds - self._demand)
        self.controller.update(self.engine.queue_delay, pressure, self._demand, seconds)


@dataclass(frozen=True, slots=True)
class Lease:
    """Keeps a model loaded for one request."""

    model: ServedModel
    suffix: str = ""  # of the name that was asked for, such as ":entropy"

    @property
    def adapter(self) -> str:
        """The one that the suffix names, or ""."""
        return next((part for part in self.suffix.split(":") if part in self.model.settings.adapters.adapter), "")


def with_suffixes(card: ModelCard, settings: ModelSettings) -> list[ModelCard]:
    """One card for each name: plain and with each adapter, those with ":entropy", and ":rankN"."""
    if card.task not in (Task.GENERATE, None):
        return [card]
    ranks = [f":rank{rank}" for rank in (FULL_RANK, *settings.ranks.ranks) if settings.ranks.ranks]
    adapters = ["", *(f":{name}" for name in settings.adapters.adapter)]
    decodings = ["", ":entropy"] if card.engine == "paged" else [""]
    suffixes = [adapter + decoding for adapter in adapters for decoding in decodings]
    return [replace(card, id=card.id + one) for one in (*suffixes, *ranks)]
