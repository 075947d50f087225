"""The service's Prometheus metrics."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from vinotap_service.chat.reply.events import Timing
from vinotap_service.errors import Reason
from vinotap_service.resources import resident_bytes
from vinotap_service.tasks.accounts import Accounts

disable_created_metrics()  # type: ignore[no-untyped-call]

_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True, slots=True)
class Occupancy:
    """Of one model."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    blocks_total: int = 0
    pid: int = 0  # of its worker

    @property
    def memory_bytes(self) -> int:
        return self.pid and resident_bytes(self.pid)


@dataclass(frozen=True, slots=True)
class RecentReply:
    ended_at: float  # by time.monotonic
    timing: Timing
    cached_share: float


_GAUGES: dict[str, tuple[str, Callable[[Occupancy], int]]] = {
    "requests_running": ("Requests that hold a place in the batch.", lambda one: one.running),
    "requests_waiting": ("Admitted requests that hold no place.", lambda one: one.waiting),
    "kv_blocks_used": ("KV cache blocks that live requests hold.", lambda one: one.blocks_used),
    "kv_blocks_total": ("All KV cache blocks.", lambda one: one.blocks_total),
    "model_ready": ("Whether the model is loaded.", lambda one: bool(one.pid)),
    "model_memory_bytes": ("The resident memory of the model's worker.", lambda one: one.memory_bytes),
}


class _Gauges(Collector):
    def __init__(self, occupancies: Callable[[], dict[str, Occupancy]]) -> None:
        self._occupancies = occupancies

    def collect(self) -> Iterator[Metric]:
        occupancies = self._occupancies()
        yield GaugeMetricFamily("vinotap_memory_bytes", "The service's memory, with its children.", resident_bytes())
        for name, (meaning, read) in _GAUGES.items():
            family = GaugeMetricFamily(f"vinotap_{name}", meaning, labels=["model"])
            for model, occupancy in occupancies.items():
                family.add_metric([model], read(occupancy))
            yield family


class _Usage(Collector):
    def __init__(self, accounts: Accounts, only: str | None) -> None:
        self._accounts, self._only = accounts, only

    def collect(self) -> Iterator[Metric]:
        return self._accounts.collect(self._only)


class Metrics:
    """The `model` label is empty for a call that failed before its model was known."""

    def __init__(self, occupancies: Callable[[], dict[str, Occupancy]], accounts: Accounts) -> None:
        self.accounts = accounts
        self.registry = CollectorRegistry()
        self.recent: deque[Timing] = deque(maxlen=1000)
        self.replies: dict[str, deque[RecentReply]] = defaultdict(lambda: deque(maxlen=60))  # by model
        self.requests = Counter("vinotap_requests", "Calls received.", ["method"], registry=self.registry)
        self.queue_wait = self._histogram("queue_wait_seconds", "From entering the queue to the first step.")
        self.first_token = self._histogram("first_token_seconds", "From arrival to the first token.")
        self.per_token = self._histogram("per_token_seconds", "Between two tokens of a choice.", _TOKEN_SECONDS)
        self.total = self._histogram("request_seconds", "From arrival to the end of a finished reply.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.audio_seconds = self._counter("audio_seconds", "Seconds of recordings that were transcribed.")
        self.preemptions = self._counter("preemptions", "Sequences that gave up their blocks, to be recomputed.")
        self.cancellations = self._counter("cancellations", "Calls that the caller left.")
        self.timeouts = self._counter("timeouts", "Calls that passed their deadline or made no progress.")
        self.errors = self._counter("errors", "Calls that failed through a fault of the service.")
        self.loads = self._counter("model_loads", "Times that the model became ready.")
        self.failures = self._counter("model_failures", "Times that the model failed to load, crashed or hung.")
        self._refusals = self._counter("refusals", "Calls refused for bad input or lack of room.", "reason")
        self.registry.register(_Gauges(occupancies))
        self._start_failures("")

    def seen_by(self, tenant: str, is_operator: bool) -> CollectorRegistry:
        """All metrics, with the usage of every tenant for an operator, and else with the caller's own."""
        registry = CollectorRegistry()
        registry.register(self.registry)
        registry.register(_Usage(self.accounts, None if is_operator else tenant))
        return registry

    def add_model(self, name: str) -> None:
        """Starts its series at zero, so that their rates are known from the start."""
        for family in vars(self).values():
            if isinstance(family, Counter | Histogram) and family not in (self.requests, self._refusals):
                family.labels(name)
        self._start_failures(name)

    def count_failure(self, model: str, reason: Reason) -> None:
        if reason is Reason.NO_PROGRESS:
            self.timeouts.labels(model).inc()
        elif reason in (Reason.INTERNAL, Reason.MODEL_FAILED):
            self.errors.labels(model).inc()
        else:
            self._refusals.labels(model, reason.name.lower()).inc()

    def _start_failures(self, model: str) -> None:
        self.errors.labels(model)
        self.timeouts.labels(model)
        for reason in (Reason.OVERLOADED, Reason.RATE_LIMITED, Reason.STORE_FULL, Reason.STORE_UNAVAILABLE):
            self._refusals.labels(model, reason.name.lower())

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _REQUEST_SECONDS) -> Histogram:
        return Histogram(f"vinotap_{name}", meaning, ["model"], buckets=buckets, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vinotap_{name}", meaning, ["model", *labels], registry=self.registry)
